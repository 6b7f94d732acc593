// Package version says which build of Drover is running.
package version

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"
	"sync"
)

const (
	module  = "github.com/drover-ml/drover"
	unknown = "(devel)"
)

// String is Drover's module version, which names the commit. It ends in "+dirty" if
// the tree had changes, and is "(devel)" if the build recorded none.
func String() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return unknown
	}
	for _, m := range append(info.Deps, &info.Main) {
		if m.Path == module && m.Version != "" && m.Replace == nil {
			return m.Version
		}
	}
	return unknown
}

// Exact is equal for two programs only if they were built from the same source. Where
// String cannot promise that, it reads the whole executable for a digest.
func Exact() string { return exact() }

var exact = sync.OnceValue(func() string {
	v := String()
	if v != unknown && !strings.HasSuffix(v, "+dirty") {
		return v
	}
	file, err := os.Open("/proc/self/exe")
	if err != nil {
		return v
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return v
	}
	return fmt.Sprintf("%s, binary %x", v, hash.Sum(nil)[:6])
})
