package cuda

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/cudatest"
	"github.com/drover-ml/drover/internal/nvrtc"
)

// Set DROVER_TEST_CUBINS to a folder to keep the machine code, for cuobjdump.
func TestEveryFileCompilesWithoutWarnings(t *testing.T) {
	compiler := cudatest.Compiler(t)
	files, _ := fs.Glob(sources, "*.cu")
	for _, file := range files {
		units := []unit{{file: file}}
		switch file {
		case "layers.cu", "loss.cu", "layernorm.cu", "attention_plain.cu":
			units = []unit{{file, device.BFloat16, 8, 768, false}, {file, device.Float32, 1, 33, false}}
		case "attention.cu":
			units = []unit{{file, device.BFloat16, 0, 64, false}, {file, device.Float16, 0, 80, false}}
		}
		for _, u := range units {
			for _, arch := range []int{80, 90} {
				name := fmt.Sprintf("%s-%v-%d-sm%d", file, u.dtype, u.width, arch)
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					code, log, err := compiler.Compile(nvrtc.Source(u.source()), arch)
					if err != nil || log != "" {
						t.Fatal(err, log)
					}
					if dir := os.Getenv("DROVER_TEST_CUBINS"); dir != "" {
						if err := os.WriteFile(filepath.Join(dir, name+".cubin"), code, 0o644); err != nil {
							t.Fatal(err)
						}
					}
				})
			}
		}
	}
}
