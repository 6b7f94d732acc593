// Localsgd learns which of some text files a line comes from. Each rank takes steps of
// its own with an optim.List, and the ranks average their weights only now and then,
// which suits a slow network. The lines come from a feeder as ragged payloads, so the
// ranks need not reach the files. It runs on a CPU, and keeps no checkpoints.
//
//	go build
//	src=$(go env GOROOT)/src
//	./localsgd feed ../../LICENSE $src/net/http/server.go $src/runtime/asm_amd64.s &
//	launcher -np 2 -out runs/localsgd -- ./localsgd train
package main

import (
	"context"
	"errors"
	"flag"

	"github.com/drover-ml/drover/worker"
)

func main() {
	address := flag.String("addr", "127.0.0.1:7070", "the feeder's `HOST:PORT`")
	share := flag.Bool("share", false, "let several feeders share the port, and so the ranks")
	flag.Parse()
	switch args := flag.Args(); {
	case len(args) >= 3 && args[0] == "feed":
		worker.Exit(feed(*address, *share, args[1:]))
	case len(args) == 1 && args[0] == "train":
		g, err := worker.Join(context.Background(), worker.Options{Device: "cpu"})
		if err == nil {
			err = g.Close(train(g, *address))
		}
		worker.Exit(err)
	default:
		worker.Exit(worker.Fatal(errors.New("usage: localsgd [flags] feed FILE FILE..., or localsgd [flags] train")))
	}
}
