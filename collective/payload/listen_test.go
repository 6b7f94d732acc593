package payload

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"
)

func TestAPortIsSharedOnlyIfBothAsk(t *testing.T) {
	for _, c := range [][2]bool{{false, false}, {false, true}, {true, false}, {true, true}} {
		first, err := Listen(t.Context(), "127.0.0.1:0", ListenOptions{ReusePort: c[0]})
		if err != nil {
			t.Fatal(err)
		}
		second, err := Listen(t.Context(), first.Addr().String(), ListenOptions{ReusePort: c[1]})
		if err == nil {
			second.Close()
		}
		first.Close()
		if shared := c[0] && c[1]; shared && err != nil || !shared && !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("ReusePort %v: %v", c, err)
		}
	}
}

func TestFramesCrossTCP(t *testing.T) {
	listener, err := Listen(t.Context(), "127.0.0.1:0", ListenOptions{})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	out, err := net.DialTimeout("tcp", listener.Addr().String(), time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	written := make(chan error, 1)
	go func() {
		var err error
		for _, tensor := range samples() {
			err = errors.Join(err, Write(out, tensor))
		}
		written <- errors.Join(err, out.Close())
	}()
	in, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer in.Close()
	if err := in.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	readAll(t, in, samples())
	if err := <-written; err != nil {
		t.Fatal(err)
	}
}
