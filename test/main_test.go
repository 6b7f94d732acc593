// Package test holds the tests that run the launcher as its users do.
package test

import (
	"testing"

	"github.com/drover-ml/drover/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
