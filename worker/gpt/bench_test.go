package gpt

import (
	"testing"

	"github.com/drover-ml/drover/device"
)

// BenchmarkTrain times the forward and backward passes in fp32 on the CPU, on as many threads as -cpu says.
func BenchmarkTrain(b *testing.B) {
	for _, size := range []struct {
		name  string
		c     Config
		batch int
	}{
		{"small", Config{Layers: 4, Width: 128, Heads: 4, Context: 64, Vocab: 256}, 12},
		{"medium", Config{Layers: 6, Width: 384, Heads: 6, Context: 256, Vocab: 256}, 8},
	} {
		b.Run(size.name, func(b *testing.B) {
			m := newModel(b, onCPU(b, 0), size.c, initialWeights(size.c, 0), NetOptions{MicroBatch: size.batch})
			batch := randomSequences(size.c, size.batch, 0)
			b.ReportAllocs()
			for b.Loop() {
				m.stage(batch)
				must(b, m.Train(m.total, 1, device.Buffer{}))
			}
			b.ReportMetric(float64(b.N*len(batch.tokens))/b.Elapsed().Seconds(), "tokens/s")
		})
	}
}
