package check

import (
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Convert checks kernels.Arrays.Convert.
func Convert(dst, src device.Buffer) error { return pair("Convert", dst, src) }

// Add checks kernels.Arrays.Add.
func Add(dst, src device.Buffer) error { return pair("Add", dst, src) }

func pair(kernel string, dst, src device.Buffer) error {
	c := begin(kernel, "dst", dst)
	c.floats("src", src)
	c.typed("src", src, src.Type(), dst.Len())
	return c.err
}

// AddRows checks kernels.Arrays.AddRows.
func AddRows(a kernels.AddRows) error {
	c := begin("AddRows", "Dst", a.Dst)
	c.floats("Src", a.Src)
	if width := c.size("Width", a.Width); a.Src.Len() > 0 || a.Pairs.Len() > 0 {
		c.rows("Src", a.Src, width)
	}
	if a.First < 0 {
		c.fail("First is %d, and must not be negative", a.First)
	}
	if a.Pairs.Len()%2 != 0 {
		c.fail("Pairs has %d elements, and must have an even number", a.Pairs.Len())
	}
	c.typed("Pairs", a.Pairs, device.Int32, a.Pairs.Len())
	return c.err
}
