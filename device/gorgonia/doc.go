// Package gorgonia shares contexts, streams and memory between gorgonia.org/cu
// and Drover. Nothing is copied, and whoever made a thing still releases it.
//
// The package is empty without the build tag gorgonia, because gorgonia.org/cu
// needs CUDA 12's headers to build, links the driver, and ends the process at
// its start on a machine that has none. scripts/build-gorgonia.sh shows the flags.
package gorgonia
