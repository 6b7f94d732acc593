// Embedding learns a table of word vectors, whose gradient travels as sparse rows.
// It sums the vectors of a document's words, and tells the topic from the sum.
//
// It runs on a CPU or on GPUs, and shows how to write for both: buffers come from
// the device, a batch goes there through pinned memory, and Gradients only queues
// work. Its train.yaml says how to run it.
package main

import (
	"errors"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/optim"
	"github.com/drover-ml/drover/worker"
	"github.com/drover-ml/drover/worker/random"
)

const table, head = 0, 1 // the tensors, in the order of Declare

type model struct {
	Words, Width int // the embedding section of train.yaml

	seed     int64
	rank     *worker.Rank
	accuracy *accuracy

	// A batch is the first word of every document, then the second, and so on, and
	// last the topics. It is in rows for the optimizer, and in ids for the kernels.
	rows        []int64
	staged, ids device.Buffer
	copied      device.Event // reached once staged may be written again

	zeros, vectors, sums, logits device.Buffer
}

func main() { worker.Main(&model{Words: 10_000, Width: 16}) }

func (m *model) Declare(j *worker.Job) (worker.Spec, error) {
	switch err := j.Section("embedding", m); {
	case err != nil:
		return worker.Spec{}, err
	case m.Words < topics || m.Words%topics != 0:
		return worker.Spec{}, j.Errorf("embedding.words", "want a multiple of the %d topics", topics)
	case m.Width < 1:
		return worker.Spec{}, j.Errorf("embedding.width", "want at least 1")
	}
	m.seed = j.Seed()
	return worker.Spec{
		Tensors: []optim.Tensor{
			{Name: "table", Shape: []int{m.Words, m.Width}, Sparse: true},
			{Name: "head", Shape: []int{m.Width, topics}},
		},
		EvalSamples: validationDocuments,
		Metrics:     []string{"accuracy"},
	}, nil
}

func (m *model) Init(tensor, first int, dst []float32) error {
	random.Normal(dst, 0.02, m.seed, tensor, first)
	return nil
}

// Open needs no Close: the device takes its memory with it when the job ends.
func (m *model) Open(r *worker.Rank) error {
	dev, n := r.Device(), r.MicroBatch
	m.rank, m.rows = r, make([]int64, length*n)
	var errs [8]error
	m.staged, errs[0] = dev.AllocPinned(device.Int32, (length+1)*n)
	m.ids, errs[1] = dev.Alloc(device.Int32, (length+1)*n)
	m.copied, errs[2] = dev.NewEvent()
	m.zeros, errs[3] = dev.Alloc(device.Float32, m.Width)
	m.vectors, errs[4] = dev.Alloc(device.Float32, length*n*m.Width)
	m.sums, errs[5] = dev.Alloc(device.Float32, n*m.Width)
	m.logits, errs[6] = dev.Alloc(device.Float32, n*topics)
	m.accuracy, errs[7] = newAccuracy(dev)
	return errors.Join(errs[:]...)
}

func (m *model) Gradients(b *worker.Batch) error {
	if err := m.forward(b, b.First, true); err != nil {
		return err
	}
	r, k, n := m.rank, m.rank.Kernels(), b.Samples
	sums, dLogits := m.sums.Slice(0, n*m.Width), m.logits.Slice(0, n*topics)
	k.MatMul(kernels.MatMul{Out: r.Grad(head), A: sums, B: dLogits, TransA: true, M: m.Width, N: topics, K: n})
	dSums := sums
	k.MatMul(kernels.MatMul{Out: dSums, A: dLogits, B: r.Weight(head), TransB: true, M: n, N: m.Width, K: topics})
	// Each word of a document gets the gradient of the sum. Rows may repeat.
	for place := range length {
		if err := r.AddRows(table, m.rows[place*n:][:n], dSums); err != nil {
			return err
		}
	}
	return nil
}

// Evaluate gives its documents negative numbers, which training never reaches.
func (m *model) Evaluate(b *worker.Batch) error {
	return m.forward(b, b.First-validationDocuments, false)
}

// forward queues the loss and the accuracy of the documents from first on. For
// training it leaves the gradient of the logits in their place.
func (m *model) forward(b *worker.Batch, first int64, train bool) error {
	r, k, n := m.rank, m.rank.Kernels(), b.Samples
	words, targets, err := m.send(first, n)
	if err != nil {
		return err
	}
	vectors, sums, logits := m.vectors.Slice(0, length*n*m.Width), m.sums.Slice(0, n*m.Width), m.logits.Slice(0, n*topics)
	k.Embed(kernels.Embed{Out: vectors, Table: r.Weight(table), Tokens: words, Positions: m.zeros, Context: 1, Width: m.Width})
	k.SumRows(sums, vectors)
	k.MatMul(kernels.MatMul{Out: logits, A: sums, B: r.Weight(head), M: n, N: topics, K: m.Width})
	m.accuracy.count(b.Metrics, logits, targets)
	k.CrossEntropy(kernels.CrossEntropy{Logits: logits, Targets: targets, Vocab: topics, Total: b.Loss, Gradient: train, Scale: b.Scale})
	return nil
}

// send queues the copy of n documents to the device. The host runs ahead of a GPU,
// so it first waits until the batch before has left the pinned memory.
func (m *model) send(first int64, n int) (words, targets device.Buffer, err error) {
	if err := m.copied.Sync(m.rank.Context()); err != nil {
		return words, targets, err
	}
	staged, ids := m.staged.Slice(0, (length+1)*n), m.ids.Slice(0, (length+1)*n)
	values := device.Elements[int32](staged)
	for i := range n {
		words, topic := document(m.seed, first+int64(i), m.Words)
		for place, word := range words {
			values[place*n+i], m.rows[place*n+i] = int32(word), int64(word)
		}
		values[length*n+i] = int32(topic)
	}
	stream := m.rank.Device().Stream()
	stream.Copy(ids, staged)
	stream.Record(m.copied)
	return ids.Slice(0, length*n), ids.Slice(length*n, ids.Len()), nil
}
