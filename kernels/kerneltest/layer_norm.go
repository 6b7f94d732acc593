package kerneltest

import (
	"math"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

type layerNormCase struct {
	Rows, Width     int
	Mean, Deviation float64
}

func layerNormCases(b backEnd) []layerNormCase {
	return sizes(b, []layerNormCase{
		{1, 1, 0, 1}, {3, 7, 0, 1}, {70, 33, 0.5, 2}, {130, 128, 0, 1}, {3, 4101, 0, 1},
		{9, 64, 0, 0.003}, // the variance is near epsilon
		{9, 96, 40, 1},    // E[x²] − mean² would lose the variance
		{2, 24, 3, 0},
	}, []layerNormCase{{1031, 384, 0, 1}, {520, 768, 1, 3}, {130, 1600, 0, 1}, {9, 12288, 0, 1}, {20000, 24, 0, 1}})
}

func (t *trial) normInputs(c layerNormCase) (x, gain *operand) {
	return t.input("X", t.dtype, c.Rows*c.Width, func(int) float64 { return c.Mean + c.Deviation*t.random.NormFloat64() }),
		t.input("Gain", t.dtype, c.Width, func(int) float64 { return 1 + t.random.NormFloat64()/2 })
}

// normStats returns a row's mean, how far that may be off, and 1 ÷ √(variance + 1e-5).
func normStats(row []float64) (mean, meanSlack, scale float64) {
	var s sum
	for _, x := range row {
		s.add(x, 0)
	}
	n := float64(len(row))
	mean = s.total / n
	var variance float64
	for _, x := range row {
		variance += (x - mean) * (x - mean) / n
	}
	return mean, s.slack() / n, 1 / math.Sqrt(variance+1e-5)
}

func testLayerNorm(t *trial, c layerNormCase) {
	x, gain := t.normInputs(c)
	bias := t.normal("Bias", c.Width, 1)
	out, stats := t.output("Out", t.dtype, c.Rows*c.Width), t.output("Stats", device.Float32, 2*c.Rows)
	for r := range c.Rows {
		row := x.values[r*c.Width:][:c.Width]
		mean, meanSlack, scale := normStats(row)
		relative := 32*eps32 + meanSlack*scale*meanSlack*scale
		stats.expect(2*r, mean, meanSlack)
		stats.expect(2*r+1, scale, relative*scale)
		for i, v := range row {
			y := (v - mean) * scale * gain.at(i)
			out.expect(r*c.Width+i, y+bias.at(i), relative*math.Abs(y)+meanSlack*scale*math.Abs(gain.at(i))+2*eps32*math.Abs(bias.at(i)))
		}
	}
	t.run(func() {
		t.set.LayerNorm(kernels.LayerNorm{Out: out.Buffer, X: x.Buffer, Gain: gain.Buffer, Bias: bias.Buffer, Stats: stats.Buffer})
	})
}

// presence is how an optional operand that is added to an output is passed.
type presence string

const (
	absent   presence = ""
	separate presence = "separate"
	inPlace  presence = "in-place"
)

// addend returns an output of n elements, and the operand that is added to it.
func (t *trial) addend(outName, name string, n int, how presence) (out, added *operand) {
	switch how {
	case inPlace:
		out = t.normal(outName, n, 1).written()
		return out, out
	case separate:
		added = t.normal(name, n, 1)
	}
	return t.output(outName, t.dtype, n), added
}

type layerNormBackwardCase struct {
	Size            layerNormCase
	Residual        presence
	DXSum, Overflow bool
}

func layerNormBackwardCases(b backEnd) (cases []layerNormBackwardCase) {
	for _, size := range layerNormCases(b) {
		cases = append(cases, layerNormBackwardCase{Size: size, Residual: inPlace, DXSum: true})
	}
	for _, size := range []layerNormCase{{37, 40, 0, 1}, {5, 19, 0, 1}} {
		for _, how := range []presence{absent, separate, inPlace} {
			cases = append(cases, layerNormBackwardCase{Size: size, Residual: how}, layerNormBackwardCase{Size: size, Residual: how, DXSum: true})
		}
	}
	return append(cases, layerNormBackwardCase{Size: layerNormCase{6, 40, 0, 1}, DXSum: true, Overflow: true})
}

func testLayerNormBackward(t *trial, c layerNormBackwardCase) {
	rows, width := c.Size.Rows, c.Size.Width
	x, gain := t.normInputs(c.Size)
	dOut := t.input("DOut", t.dtype, rows*width, func(i int) float64 {
		if c.Overflow && i == width+3 {
			return math.Inf(1)
		}
		return t.random.NormFloat64()
	})
	stats := t.input("Stats", device.Float32, 2*rows, func(i int) float64 {
		mean, _, scale := normStats(x.values[i/2*width:][:width])
		return [2]float64{mean, scale}[i%2]
	})
	dx, residual := t.addend("DX", "DResidual", rows*width, c.Residual)
	dGain, dBias := t.output("DGain", t.dtype, width), t.output("DBias", t.dtype, width)
	var dxSum *operand
	if c.DXSum {
		dxSum = t.output("DXSum", t.dtype, width)
	}

	gains, biases, dxs := make([]sum, width), make([]sum, width), make([]sum, width)
	for r := range rows {
		at, mean, scale := r*width, stats.at(2*r), stats.at(2*r+1)
		y := func(i int) float64 { return (x.at(at+i) - mean) * scale }
		ySlack := 2 * eps32 * math.Abs(mean) * scale // x·scale − mean·scale is a fair way to take y
		var g, gy sum
		for i := range width {
			d := dOut.at(at + i)
			g.add(d*gain.at(i)/float64(width), 0)
			gy.add(d*gain.at(i)*y(i)/float64(width), math.Abs(d*gain.at(i))*ySlack/float64(width))
			gains[i].add(d*y(i), math.Abs(d)*ySlack)
			biases[i].add(d, 0)
		}
		for i := range width {
			var s sum
			s.add(scale*dOut.at(at+i)*gain.at(i), 0)
			s.add(-scale*g.total, scale*g.slack())
			s.add(-scale*y(i)*gy.total, scale*(math.Abs(y(i))*gy.slack()+ySlack*gy.size))
			s.add(residual.at(at+i), 0)
			dx.expect(at+i, s.total, s.slack())
			dxs[i].add(s.total, s.slack())
		}
	}
	for i := range width {
		dGain.expect(i, gains[i].total, gains[i].slack())
		dBias.expect(i, biases[i].total, biases[i].slack())
		dxSum.expect(i, dxs[i].total, dxs[i].slackIfRounded(t.dtype))
	}
	t.run(func() {
		t.set.LayerNormBackward(kernels.LayerNormBackward{
			DX: dx.Buffer, DGain: dGain.Buffer, DBias: dBias.Buffer, DOut: dOut.Buffer, X: x.Buffer, Gain: gain.Buffer,
			Stats: stats.Buffer, DResidual: residual.buffer(), DXSum: dxSum.buffer(),
		})
	})
}
