// Package arith holds the arithmetic of one element, which the C and the CUDA
// kernels both include.
//
// The build cache does not see a header outside a package's own folder, so a
// cgo package that includes arith.h must also import this package.
package arith

import _ "embed"

// Header is the text of arith.h.
//
//go:embed arith.h
var Header string
