// Classifier learns Fashion-MNIST with one hidden layer. Its train.yaml says how to run it.
package main

import (
	"compress/gzip"
	"io"
	"os"
	"slices"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/optim"
	"github.com/drover-ml/drover/worker"
	"github.com/drover-ml/drover/worker/random"
)

const pixels, classes, trainImages, testImages = 28 * 28, 10, 60_000, 10_000
const imagesHeader, labelsHeader = 16, 8 // bytes, at the start of each file
const w1, b1, w2 = 0, 1, 2               // the tensors, in the order of Declare

type classifier struct {
	Folder worker.Path // the exported fields are the classifier section of train.yaml
	Hidden int
	rank   *worker.Rank
	seed   int64
	data   [4][]byte // the training images and labels, then those of the test
}

func main() { worker.Main(&classifier{Folder: "/usr/share/datasets/fashion-mnist", Hidden: 128}) }

func (c *classifier) Declare(j *worker.Job) (spec worker.Spec, err error) {
	if err := j.Section("classifier", c); err != nil {
		return spec, err
	} else if c.Hidden < 1 {
		return spec, j.Errorf("classifier.hidden", "want at least 1")
	}
	for i, name := range []string{"train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"} {
		if c.data[i], err = gunzip(string(c.Folder) + "/" + name + "-ubyte.gz"); err != nil {
			return spec, j.Errorf("classifier.folder", "%w; Debian's package dataset-fashion-mnist has the files", err)
		}
	}
	c.seed = j.Seed()
	return worker.Spec{CPUOnly: true, EvalSamples: testImages, Metrics: []string{"accuracy"}, Tensors: []optim.Tensor{
		{Name: "w1", Shape: []int{pixels, c.Hidden}}, {Name: "b1", Shape: []int{c.Hidden}}, {Name: "w2", Shape: []int{c.Hidden, classes}},
	}}, nil
}

func (c *classifier) Init(tensor, first int, dst []float32) error {
	random.Normal(dst, 0.05, c.seed, tensor, first)
	return nil
}

func (c *classifier) Open(r *worker.Rank) error       { c.rank = r; return nil }
func (c *classifier) Gradients(b *worker.Batch) error { return c.run(b, true) }
func (c *classifier) Evaluate(b *worker.Batch) error  { return c.run(b, false) }

func (c *classifier) run(b *worker.Batch, train bool) error {
	r, k, n, h := c.rank, c.rank.Kernels(), b.Samples, c.Hidden
	x, y, scores := make([]float32, n*pixels), make([]int32, n), make([]float32, n*classes)
	for i := range n {
		images, labels, at := c.data[2], c.data[3], b.First+int64(i)
		if train { // by the sample's number, so that every number of ranks sees the same order
			images, labels, at = c.data[0], c.data[1], random.Shuffle(c.seed, at, trainImages)
		}
		for p, grey := range images[imagesHeader+at*pixels:][:pixels] {
			x[i*pixels+p] = float32(grey) / 255
		}
		y[i] = int32(labels[labelsHeader+at])
	}
	in, logits, pre, act := device.Of(x), device.Of(scores), device.Of(make([]float32, n*h)), device.Of(make([]float32, n*h))
	k.MatMul(kernels.MatMul{Out: pre, A: in, B: r.Weight(w1), Bias: r.Weight(b1), GELU: act, M: n, N: h, K: pixels})
	k.MatMul(kernels.MatMul{Out: logits, A: act, B: r.Weight(w2), M: n, N: classes, K: h})
	for i, label := range y {
		if row := scores[i*classes:][:classes]; slices.Index(row, slices.Max(row)) == int(label) {
			device.Elements[float64](b.Metrics)[0]++
		}
	}
	k.CrossEntropy(kernels.CrossEntropy{Logits: logits, Targets: device.Of(y), Vocab: classes, Total: b.Loss, Gradient: train, Scale: b.Scale})
	if train { // backward works in place: logits, and then act, come to hold their gradients
		k.MatMul(kernels.MatMul{Out: r.Grad(w2), A: act, B: logits, TransA: true, M: h, N: classes, K: n})
		k.MatMul(kernels.MatMul{Out: act, A: logits, B: r.Weight(w2), TransB: true, M: n, N: h, K: classes})
		k.GELUBackward(kernels.GELUBackward{D: act, X: pre, DSum: r.Grad(b1)})
		k.MatMul(kernels.MatMul{Out: r.Grad(w1), A: in, B: act, TransA: true, M: pixels, N: h, K: n})
	}
	return nil
}

func gunzip(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(unzipped)
}
