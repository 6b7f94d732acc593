package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/drover-ml/drover/collective/payload"
	"github.com/drover-ml/drover/device"
)

// A rank sends its number. The feeder answers with the held-out lines, and then with
// that rank's batches for as long as it reads them.
const (
	linesPerFile = 16 // in a batch
	patience     = time.Minute
)

// lines holds some lines of each file.
type lines [][]string

// frame packs the lines with no padding: a level of offsets for the files, and one for their lines.
func (l lines) frame() payload.Tensor {
	var text []byte
	fileEnds, lineEnds := []int64{0}, []int64{0}
	for _, file := range l {
		for _, line := range file {
			text = append(text, line...)
			lineEnds = append(lineEnds, int64(len(text)))
		}
		fileEnds = append(fileEnds, int64(len(lineEnds)-1))
	}
	return payload.Tensor{Layout: payload.Ragged, Shape: []int{len(text)}, Data: device.Of(text), Offsets: [][]int64{fileEnds, lineEnds}}
}

// receive is the reverse of frame. Read has checked that the offsets fit the data.
func receive(conn net.Conn) (lines, error) {
	_ = conn.SetDeadline(time.Now().Add(patience)) // It fails only if Read will.
	t, err := payload.Read(conn, payload.Limits{})
	if err == nil && (len(t.Offsets) != 2 || len(t.Offsets[0]) < 2) {
		err = errors.New("the frame does not hold lines of files")
	}
	if err != nil {
		return nil, fmt.Errorf("read from the feeder at %s: %w", conn.RemoteAddr(), err)
	}
	text, fileEnds, lineEnds := string(device.Elements[byte](t.Data)), t.Offsets[0], t.Offsets[1]
	l := make(lines, len(fileEnds)-1)
	for file := range l {
		for i := fileEnds[file]; i < fileEnds[file+1]; i++ {
			l[file] = append(l[file], text[lineEnds[i]:lineEnds[i+1]])
		}
	}
	return l, nil
}

func send(conn net.Conn, t payload.Tensor) error {
	_ = conn.SetDeadline(time.Now().Add(patience)) // It fails only if Write will.
	return payload.Write(conn, t)
}

// feed serves the files until the process is ended.
func feed(address string, share bool, paths []string) error {
	training, heldOut, err := load(paths)
	if err != nil {
		return err
	}
	listener, err := payload.Listen(context.Background(), address, payload.ListenOptions{ReusePort: share})
	if err != nil {
		return err
	}
	fmt.Println("feeding on", listener.Addr())
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			log.Printf("%s has left: %v", conn.RemoteAddr(), serve(conn, training, heldOut))
		}()
	}
}

// load holds out as many of each file's distinct lines: a fifth of the shortest file's.
func load(paths []string) (training, heldOut lines, err error) {
	held := 1000
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, nil, err
		}
		var file []string
		for line := range strings.Lines(string(text)) {
			if line = strings.TrimSpace(line); line != "" {
				file = append(file, line)
			}
		}
		slices.Sort(file)
		if file = slices.Compact(file); len(file) < 5 {
			return nil, nil, fmt.Errorf("%s has %d distinct lines, and needs at least 5", path, len(file))
		}
		rand.New(rand.NewPCG(0, 0)).Shuffle(len(file), func(i, j int) { file[i], file[j] = file[j], file[i] })
		training, held = append(training, file), min(held, len(file)/5)
	}
	for i, file := range training {
		training[i], heldOut = file[held:], append(heldOut, file[:held])
	}
	return training, heldOut, nil
}

// serve draws batches that depend only on the rank, so any feeder may serve it.
func serve(conn net.Conn, training, heldOut lines) error {
	_ = conn.SetDeadline(time.Now().Add(patience)) // It fails only if Read will.
	rank, err := payload.Read(conn, payload.Limits{DataBytes: 8, Indices: 1})
	if err != nil {
		return err
	} else if rank.Data.Type() != device.Int64 || rank.Data.Len() != 1 {
		return errors.New("it did not send a rank")
	}
	random := rand.New(rand.NewPCG(1, uint64(device.Elements[int64](rank.Data)[0])))
	for batch := heldOut; err == nil; {
		err = send(conn, batch.frame())
		batch = make(lines, len(training))
		for i, file := range training {
			for range linesPerFile {
				batch[i] = append(batch[i], file[random.IntN(len(file))])
			}
		}
	}
	return err
}
