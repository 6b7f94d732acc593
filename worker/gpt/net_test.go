package gpt

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// odd has a vocabulary that is padded, and no size that is a whole vector.
var odd = Config{Layers: 3, Width: 36, Heads: 2, Context: 19, Vocab: 77}

// Every element's gradient is compared with central differences of the float64 reference.
func TestGradientsMatchFiniteDifferences(t *testing.T) {
	for _, c := range []Config{{Layers: 2, Width: 8, Heads: 2, Context: 5, Vocab: 11}, {Layers: 1, Width: 6, Heads: 1, Context: 4, Vocab: 8}} {
		weights, batch := livelyWeights(c), randomSequences(c, 3, 0)
		w, want := widen(weights), widen(weights)
		for i := range w {
			for j, x := range w[i] {
				const h = 1e-5
				w[i][j] = x + h
				above := referenceLoss(c, w, batch)
				w[i][j] = x - h
				want[i][j] = (above - referenceLoss(c, w, batch)) / (2 * h)
				w[i][j] = x
			}
		}
		for dtype, tolerance := range tolerances {
			t.Run(fmt.Sprintf("%+v/%v", c, dtype), func(t *testing.T) {
				loss, grads := newModel(t, onCPU(t, 1), c, weights, NetOptions{Type: dtype, MicroBatch: 3}).train(batch)
				wantNear(t, "the loss", loss, referenceLoss(c, w, batch), tolerance.loss)
				wantClose(t, c, grads, want, tolerance.gradient)
			})
		}
	}
}

func TestOptionsThreadsAndEarlierBatchesChangeNoBit(t *testing.T) {
	c := Config{Layers: 3, Width: 96, Heads: 3, Context: 70, Vocab: 77}
	weights, batch := livelyWeights(c), randomSequences(c, 5, 0)
	for _, dtype := range []device.DType{device.Float32, device.BFloat16} {
		wantLoss, want := newModel(t, onCPU(t, 1), c, weights, NetOptions{Type: dtype, MicroBatch: 5}).train(batch)
		for threads, o := range map[int]NetOptions{2: {MicroBatch: 5}, 3: {MicroBatch: 7}, 7: {MicroBatch: 6, Recompute: true}} {
			o.Type = dtype
			m := newModel(t, onCPU(t, threads), c, weights, o)
			m.train(randomSequences(c, o.MicroBatch, 1))
			if loss, grads := m.train(batch); loss != wantLoss || !reflect.DeepEqual(grads, want) {
				t.Errorf("%+v on %d threads: loss %v, against %v; or other gradients", o, threads, loss, wantLoss)
			}
			m.stage(batch)
			must(t, m.Eval(m.total))
			if loss := m.loss(); loss != wantLoss || !reflect.DeepEqual(m.gradients(), want) {
				t.Errorf("%+v: Eval gives loss %v, against %v; or it changed the gradients", o, loss, wantLoss)
			}
		}
	}
}

func TestScalesMultiplyGradientsAndNotTheLoss(t *testing.T) {
	m, batch := newModel(t, onCPU(t, 1), odd, livelyWeights(odd), NetOptions{MicroBatch: 2}), randomSequences(odd, 2, 0)
	wantLoss, want := m.train(batch)
	for _, g := range want {
		for i := range g {
			g[i] *= 8
		}
	}
	m.stage(batch)
	must(t, m.Train(m.total, 0.25, device.Of([]float32{32})))
	wantNear(t, "the loss", m.loss(), wantLoss, 0)
	wantClose(t, odd, m.gradients(), want, 0)
}

func TestShortSequencesAndPredictMatchTheReference(t *testing.T) {
	weights, batch := livelyWeights(odd), randomSequences(odd, 1, 0)
	m := newModel(t, onCPU(t, 2), odd, weights, NetOptions{MicroBatch: 2})
	var wantLoss float64
	for at, want := range referenceLogits(odd, widen(weights), batch.tokens) {
		got, err := m.Predict(t.Context(), batch.tokens[:at+1])
		must(t, err)
		var total float64
		for v := range max(len(got), len(want)) {
			if total += math.Exp(want[v]); !(math.Abs(float64(got[v])-want[v]) <= 1e-5) {
				t.Fatalf("after %d tokens, logit %d is %v, and must be %v", at+1, v, got[v], want[v])
			}
		}
		if at < 4 {
			wantLoss += math.Log(total) - want[batch.targets[at]]
		}
	}
	for at := 4; at < odd.Context; at++ {
		batch.tokens[at], batch.targets[at] = 0, -1
	}
	m.stage(batch)
	must(t, m.Eval(m.total))
	wantNear(t, "the loss of 4 tokens", m.loss(), wantLoss, 1e-6)
}

// strict is parameters as a sharded optimizer holds them: a weight is not there
// before Need, and a gradient is taken away at Ready.
type strict struct {
	*model
	arriving, taken [][]float32
	order           []int
	unread          []int // needed, and not yet read
	mostUnread      int
}

func (s *strict) Need(i int) {
	device.Encode(s.weights[i], s.arriving[i])
	s.unread = append(s.unread, i)
	s.mostUnread = max(s.mostUnread, len(s.unread))
}

func (s *strict) Weight(i int) device.Buffer {
	s.unread = slices.DeleteFunc(s.unread, func(j int) bool { return j == i })
	return s.model.Weight(i)
}

func (s *strict) Ready(i int) {
	s.taken[i], s.order = slices.Clone(device.Elements[float32](s.grads[i])), append(s.order, i)
	spoil(s.grads[i])
}

func spoil(b device.Buffer) { device.Encode(b, slices.Repeat([]float32{float32(math.NaN())}, b.Len())) }

func TestNeedAndReadyBracketEachTensor(t *testing.T) {
	weights, batch := livelyWeights(odd), randomSequences(odd, 2, 0)
	m := newModel(t, onCPU(t, 1), odd, weights, NetOptions{MicroBatch: 2, Recompute: true})
	_, want := m.train(batch)
	s := &strict{model: m, arriving: weights, taken: make([][]float32, len(weights))}
	m.params = s
	for i := range weights {
		spoil(m.weights[i])
		spoil(m.grads[i])
	}
	_, left := m.train(batch)
	wantClose(t, odd, s.taken, want, 0)
	for i, g := range left {
		if slices.ContainsFunc(g, func(x float32) bool { return !math.IsNaN(float64(x)) }) {
			t.Errorf("gradient %d was written after Ready", i)
		}
	}
	if s.mostUnread > 1 {
		t.Errorf("it waited for %d weights before it read any, and so hides less of their gathering", s.mostUnread)
	}
	// Buckets are cut from the last tensor to the first, and can start only as they fill.
	for at, i := range s.order {
		if want := len(weights) - 1 - at; i != want {
			t.Fatalf("the order of Ready is %v, and must run from last to first", s.order)
		}
	}
}

// laggard is a device that, like a GPU at its worst, runs nothing until the host waits for it.
type laggard struct {
	device.Device
	kernels.Set
	queue []func()
	ran   int
}

type laggardStream struct {
	device.Stream
	*laggard
}

type laggardEvent struct {
	device.Event
	l  *laggard
	at int
}

func (l *laggard) later(work func()) { l.queue = append(l.queue, work) }

func (l *laggard) runTo(end int) {
	for ; l.ran < end; l.ran++ {
		l.queue[l.ran]()
	}
}

func (l *laggard) Close() error                    { return nil }
func (l *laggard) Stream() device.Stream           { return laggardStream{l.Device.Stream(), l} }
func (l *laggard) NewEvent() (device.Event, error) { return &laggardEvent{l: l}, nil }
func (l *laggard) Free(b device.Buffer, _ ...device.Stream) error {
	l.runTo(len(l.queue))
	return l.Device.Free(b)
}
func (l *laggard) Embed(a kernels.Embed)               { l.later(func() { l.Set.Embed(a) }) }
func (l *laggard) AddRows(a kernels.AddRows)           { l.later(func() { l.Set.AddRows(a) }) }
func (l *laggard) MatMul(a kernels.MatMul)             { l.later(func() { l.Set.MatMul(a) }) }
func (l *laggard) SumRows(out, x device.Buffer)        { l.later(func() { l.Set.SumRows(out, x) }) }
func (l *laggard) LayerNorm(a kernels.LayerNorm)       { l.later(func() { l.Set.LayerNorm(a) }) }
func (l *laggard) Attention(a kernels.Attention)       { l.later(func() { l.Set.Attention(a) }) }
func (l *laggard) GELUBackward(a kernels.GELUBackward) { l.later(func() { l.Set.GELUBackward(a) }) }
func (l *laggard) CrossEntropy(a kernels.CrossEntropy) { l.later(func() { l.Set.CrossEntropy(a) }) }
func (l *laggard) LayerNormBackward(a kernels.LayerNormBackward) {
	l.later(func() { l.Set.LayerNormBackward(a) })
}
func (l *laggard) AttentionBackward(a kernels.AttentionBackward) {
	l.later(func() { l.Set.AttentionBackward(a) })
}
func (s laggardStream) Close() error                { return nil }
func (s laggardStream) Copy(dst, src device.Buffer) { s.later(func() { s.Stream.Copy(dst, src) }) }
func (s laggardStream) Zero(b device.Buffer)        { s.later(func() { s.Stream.Zero(b) }) }
func (s laggardStream) Record(e device.Event)       { e.(*laggardEvent).at = len(s.queue) }
func (s laggardStream) Sync(context.Context) error  { s.runTo(len(s.queue)); return s.Err() }
func (e *laggardEvent) Sync(context.Context) error  { e.l.runTo(e.at); return nil }
func (e *laggardEvent) Close() error                { return nil }

// runAhead queues more micro-batches than the feed has slots, and only then waits.
func (m *model) runAhead(queued func(microBatches int)) (float64, [][]float32) {
	for i := range 3 * feedSlots {
		m.stage(randomSequences(m.config, 1+i%m.options.MicroBatch, uint64(i)))
		if i%3 == 1 {
			must(m.t, m.Eval(m.total))
		} else {
			must(m.t, m.Train(m.total, 1, device.Buffer{}))
		}
		queued(i + 1)
	}
	return m.loss(), m.gradients()
}

func TestTheHostRunsAheadOfTheDevice(t *testing.T) {
	b, weights, o := onCPU(t, 1), livelyWeights(odd), NetOptions{MicroBatch: 2}
	wantLoss, want := newModel(t, b, odd, weights, o).runAhead(func(int) {})
	l := &laggard{Device: b.dev, Set: b.set}
	m := newModel(t, backEnd{l, l}, odd, weights, o)
	setUp := len(l.queue)
	loss, grads := m.runAhead(func(microBatches int) {
		if microBatches <= feedSlots && l.ran > setUp {
			t.Errorf("the host waited for the device at micro-batch %d", microBatches)
		}
	})
	wantNear(t, "the loss", loss, wantLoss, 0)
	wantClose(t, odd, grads, want, 0)
}

func (m *model) wantNoAllocation() {
	m.t.Helper()
	batch := randomSequences(m.config, m.options.MicroBatch, 0)
	if n := testing.AllocsPerRun(2*feedSlots, func() {
		m.stage(batch)
		must(m.t, m.Train(m.total, 1, device.Buffer{}))
		m.stage(batch)
		must(m.t, m.Eval(m.total))
	}); n != 0 {
		m.t.Errorf("a step makes %v allocations", n)
	}
}

func TestAStepAllocatesNothing(t *testing.T) {
	newModel(t, onCPU(t, 2), odd, livelyWeights(odd), NetOptions{MicroBatch: 2, Recompute: true}).wantNoAllocation()
}

func TestMemory(t *testing.T) {
	const gib = 1 << 30
	for _, c := range []struct {
		config Config
		o      NetOptions
		most   float64
	}{
		{Config{12, 768, 12, 1024, 50257}, NetOptions{Type: device.BFloat16, MicroBatch: 32}, 14.5}, // torch.compile takes 15.1
		{Config{48, 1600, 25, 1024, 50257}, NetOptions{Type: device.BFloat16, MicroBatch: 64, Recompute: true}, 44},
	} {
		total := c.config.Memory(c.o)
		for _, tensor := range c.config.Tensors() {
			total += 16 * tensor.Len() // weight, gradient, master and two moments
		}
		if got := float64(total) / gib; got > c.most {
			t.Errorf("%+v with %+v takes %.2f GiB, and must fit in %v", c.config, c.o, got, c.most)
		}
	}
	if got := (Config{1 << 16, 1 << 20, 1, 1 << 24, 256}).Memory(NetOptions{MicroBatch: 1 << 20}); got != math.MaxInt {
		t.Errorf("a model beyond an int takes %d bytes", got)
	}

	b, o := onCPU(t, 1), NetOptions{MicroBatch: 40}
	m := newModel(t, b, odd, livelyWeights(odd), o)
	open, err := b.dev.Memory()
	must(t, err)
	pinned := m.feed.pinned.Bytes()
	must(t, m.Close())
	closed, err := b.dev.Memory()
	must(t, err)
	wantNear(t, "the memory that Close frees", float64(open.InUse-closed.InUse-pinned), float64(odd.Memory(o)), 0.01)
}

func TestBadUseIsRefused(t *testing.T) {
	b := onCPU(t, 1)
	m := newModel(t, b, odd, livelyWeights(odd), NetOptions{MicroBatch: 2})
	newNet := func(c Config, o NetOptions) error {
		_, err := NewNet(b.dev, b.set, c, m, o)
		return err
	}
	wantError(t, newNet(Config{3, 36, 5, 19, 77}, NetOptions{MicroBatch: 1}), "model.width is 36", "model.heads, which is 5")
	wantError(t, newNet(Config{0, 36, 2, 19, 77}, NetOptions{MicroBatch: 1}), "model.layers is 0")
	wantError(t, newNet(odd, NetOptions{}), "micro-batch is 0")
	wantError(t, newNet(odd, NetOptions{Type: device.Int32, MicroBatch: 1}), "not in int32")
	wantError(t, newNet(odd, NetOptions{Type: device.BFloat16, MicroBatch: 1}), "transformer.wte.weight is 2772 fp32", "bf16")

	_, _, err := m.Stage(t.Context(), 3)
	wantError(t, err, "cannot stage 3 sequences")
	wantError(t, m.Eval(m.total), "call Stage")
	_, err = m.Predict(t.Context(), make([]int32, 20))
	wantError(t, err, "from 20 tokens")
	_, err = m.Predict(t.Context(), []int32{1, -1})
	wantError(t, err, "token 1 of the micro-batch is -1")
	batch := randomSequences(odd, 1, 0)
	batch.targets[3] = 77 // a column that the padded logits do have
	m.stage(batch)
	wantError(t, m.Train(m.total, 1, device.Buffer{}), "target 3 of the micro-batch is 77, outside the vocabulary of 77")

	m.train(randomSequences(odd, 1, 0)) // none of that has harmed the net
	must(t, m.Close())
	_, _, err = m.Stage(t.Context(), 1)
	wantError(t, err, "closed")
}
