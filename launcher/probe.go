package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/internal/exit"
)

// A probe is a question that takes a call into a driver, which may crash or never
// return. It is put to a child process, under a deadline.
type probe func(ctx context.Context, args []string) (answer any, err error)

var probes = map[string]probe{
	"cuda-order": func(context.Context, []string) (any, error) { return cuda.Visible() },
}

const probePatience = time.Minute

// probeReply is what a child writes to its file 3: libraries write to stdout.
type probeReply struct {
	Answer json.RawMessage
	Error  string
}

func init() {
	register(command{
		name:     "probe",
		usage:    "NAME [ARG ...]",
		summary:  "answer a question for the launcher that started this process",
		examples: "launcher probe cuda-order 3>&1",
		hidden:   true,
		run:      answerProbe,
	})
}

func answerProbe(ctx context.Context, flags *flag.FlagSet, args []string) error {
	words, err := parse(flags, args)
	if err != nil {
		return err
	}
	if len(words) == 0 || probes[words[0]] == nil {
		return exit.Usagef("no such probe: %q", words)
	}
	var reply probeReply
	answer, err := probes[words[0]](ctx, words[1:])
	if err == nil {
		reply.Answer, err = json.Marshal(answer)
	}
	if err != nil {
		reply.Error = err.Error()
	}
	return json.NewEncoder(os.NewFile(3, "the launcher's pipe")).Encode(reply)
}

// cudaOrder is a gpus.Order that keeps CUDA out of this process.
func cudaOrder(ctx context.Context) ([]string, error) {
	var uuids []string
	err := askProbe(ctx, probePatience, &uuids, "cuda-order")
	return uuids, err
}

// askProbe runs the probe that args name, and decodes its answer.
func askProbe(ctx context.Context, patience time.Duration, answer any, args ...string) error {
	replies, childEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer replies.Close()
	ctx, cancel := context.WithTimeoutCause(ctx, patience,
		fmt.Errorf("no answer within %s; if nvidia-smi hangs too, reboot the host", patience))
	defer cancel()
	var output bytes.Buffer
	child := exec.CommandContext(ctx, "/proc/self/exe", append([]string{"probe", "--"}, args...)...)
	child.Args[0] = os.Args[0]
	child.Stdout, child.Stderr, child.ExtraFiles = &output, &output, []*os.File{childEnd}
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	child.WaitDelay = time.Second

	ended := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // Pdeathsig follows the thread that starts the child.
		defer runtime.UnlockOSThread()
		err := child.Start()
		childEnd.Close()
		if err != nil {
			ended <- err
			return
		}
		var reply probeReply
		decodeErr := json.NewDecoder(replies).Decode(&reply)
		switch err := child.Wait(); {
		case decodeErr != nil:
			ended <- fmt.Errorf("the test process crashed (%w): %.300s", cmp.Or(err, decodeErr), firstLine(output.String()))
		case reply.Error != "":
			ended <- errors.New(strings.TrimSpace(reply.Error))
		default:
			ended <- json.Unmarshal(reply.Answer, answer)
		}
	}()
	select {
	case err = <-ended:
	case <-ctx.Done():
		// A process that is stuck in a driver may outlast even SIGKILL.
		select {
		case <-ended:
		case <-time.After(2 * time.Second):
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
