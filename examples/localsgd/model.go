package main

import (
	"errors"
	"math"
	"slices"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
)

// model is a softmax regression on a line's pairs of neighbouring bytes. Its tensors
// are its own: an optim.List updates them where they lie.
type model struct {
	files       int
	table, bias optim.Param // the table has a score for each file in the row of each pair
}

func newModel(dev device.Device, files int) (*model, error) {
	m := &model{files: files}
	var errs [4]error
	m.table.Weight, errs[0] = dev.Alloc(device.Float32, 256*256*files)
	m.table.Grad, errs[1] = dev.Alloc(device.Float32, 256*256*files)
	m.bias.Weight, errs[2] = dev.Alloc(device.Float32, files)
	m.bias.Grad, errs[3] = dev.Alloc(device.Float32, files)
	return m, errors.Join(errs[:]...)
}

// run returns the mean loss and the accuracy of a batch, and sets the gradients.
func (m *model) run(batch lines) (loss, accuracy float64) {
	table, dTable := device.Elements[float32](m.table.Weight), device.Elements[float32](m.table.Grad)
	bias, dBias := device.Elements[float32](m.bias.Weight), device.Elements[float32](m.bias.Grad)
	clear(dTable)
	clear(dBias)
	n := float64(len(slices.Concat(batch...)))
	for file, texts := range batch {
		for _, line := range texts {
			var rows []int
			previous := int('\n')
			for _, b := range []byte(line) {
				rows, previous = append(rows, (previous*256+int(b))*m.files), int(b)
			}
			share := float32(1 / math.Sqrt(float64(len(rows))))
			scores := slices.Clone(bias)
			for _, row := range rows {
				for i := range scores {
					scores[i] += share * table[row+i]
				}
			}
			best, total := slices.Max(scores), 0.0
			for _, score := range scores {
				total += math.Exp(float64(score - best))
			}
			loss += math.Log(total) - float64(scores[file]-best)
			if slices.Index(scores, best) == file {
				accuracy++
			}
			for i, score := range scores {
				d := math.Exp(float64(score-best)) / total
				if i == file {
					d--
				}
				dBias[i] += float32(d / n)
				for _, row := range rows {
					dTable[row+i] += share * float32(d/n)
				}
			}
		}
	}
	return loss / n, accuracy / n
}
