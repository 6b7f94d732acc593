package main

// #include "host.h"
// extern char **environ;
import "C"

import (
	"os"
	"strings"
	"unsafe"
)

// followEnvironment gives Go the program's environment as it is now. Go starts with
// the one that the process was started with, so it would miss a RANK or a
// CUDA_VISIBLE_DEVICES that the program has set since.
func followEnvironment() {
	now := map[string]string{}
	for p := C.environ; p != nil && *p != nil; p = (**C.char)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) {
		name, value, _ := strings.Cut(C.GoString(*p), "=")
		if _, repeated := now[name]; !repeated {
			now[name] = value
		}
	}
	// These write through to C, which has the same already. They fail only for a bad name.
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := now[name]; !kept {
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range now {
		if old, set := os.LookupEnv(name); !set || old != value {
			_ = os.Setenv(name, value)
		}
	}
}

// lend sets a variable, unless value is NULL, until undo is called.
func lend(name string, value *C.char) (undo func()) {
	if value == nil {
		return func() {}
	}
	// These fail only for a bad name, or a NUL in the value.
	old, wasSet := os.LookupEnv(name)
	_ = os.Setenv(name, C.GoString(value))
	return func() {
		if wasSet {
			_ = os.Setenv(name, old)
		} else {
			_ = os.Unsetenv(name)
		}
	}
}
