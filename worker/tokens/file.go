package tokens

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/bits"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// file is a run of little-endian tokens on disk.
type file struct {
	path     string
	id       fileID
	isTokens bool
	layout
	first int64 // the tokens in the files before it
}

// layout says where a file's tokens are.
type layout struct {
	header int64 // bytes before the first token
	width  int64 // bytes in a token
	count  int64
	spare  int64 // bytes after the last token
}

func (l layout) byteOf(token int64) int64 { return l.header + token*l.width }

type fileID struct{ device, inode uint64 }

func idOf(info fs.FileInfo) fileID {
	stat := info.Sys().(*syscall.Stat_t)
	return fileID{stat.Dev, stat.Ino}
}

// describe finds the layout of every file, several at a time, since on a
// network file system each takes a round trip.
func (c *Corpus) describe(files []file) error {
	const workers, batch = 16, 64
	var group errgroup.Group
	group.SetLimit(workers)
	errs := make([]error, len(files)/batch+1) // in order, so that every rank reports the same file
	for lo := 0; lo < len(files); lo += batch {
		group.Go(func() error {
			for i := lo; i < min(lo+batch, len(files)) && errs[lo/batch] == nil; i++ {
				errs[lo/batch] = files[i].describe()
			}
			return nil
		})
	}
	if err := cmp.Or(group.Wait(), cmp.Or(errs...)); err != nil {
		return err
	}
	if i := slices.IndexFunc(files, func(f file) bool { return f.spare > 0 }); i >= 0 {
		c.warnf("%s has %d bytes after the %d tokens that its header counts; they are left out", files[i].path, files[i].spare, files[i].count)
	}
	if i := slices.IndexFunc(files, func(f file) bool { return f.isTokens != files[0].isTokens }); i >= 0 {
		c.warnf("of %s and %s, one is read as bytes and one as tokens, and they share one vocabulary", files[0].path, files[i].path)
	}
	return nil
}

func (f *file) describe() error {
	info, err := os.Stat(f.path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; data is read in a random order, so save a pipe's output to a file first", f.path)
	}
	f.id = idOf(info)
	if !f.isTokens {
		f.layout = layout{width: 1, count: info.Size()}
		// Without this an unreadable file would end the job hours from now.
		if err := unix.Access(f.path, unix.R_OK); err != nil {
			return &fs.PathError{Op: "open", Path: f.path, Err: err}
		}
		return nil
	}
	head, err := readHead(f.path)
	if err != nil {
		return err
	}
	if f.layout, err = tokenLayout(head, info.Size()); err != nil {
		return fmt.Errorf("%s: %w", f.path, err)
	}
	return nil
}

// readHead returns enough of a file's start to tell what it is.
func readHead(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	head := make([]byte, 64)
	n, err := f.ReadAt(head, 0)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return head[:n], err
}

// llm.c's files begin with 256 int32: a magic number, a version and a count.
const llmcHeaderBytes = 1024

var llmcFormats = map[uint32]struct {
	version uint32
	width   int64
}{20240520: {1, 2}, 20240801: {7, 4}}

// tokenLayout reads the head of a token file of the given size. One with no
// header that it knows is nanoGPT's: bare uint16.
func tokenLayout(head []byte, size int64) (layout, error) {
	var words [3]uint32
	for i := range min(len(words), len(head)/4) {
		words[i] = binary.LittleEndian.Uint32(head[4*i:])
	}
	magic, version, count := words[0], words[1], int64(words[2])
	format, known := llmcFormats[magic]
	_, swapped := llmcFormats[bits.ReverseBytes32(magic)]
	l := layout{header: llmcHeaderBytes, width: format.width, count: count}
	switch {
	case known && size < llmcHeaderBytes:
		return layout{}, fmt.Errorf("it ends at offset %d, inside its header of %d bytes; copy or make it again", size, llmcHeaderBytes)
	case known && version != format.version:
		return layout{}, fmt.Errorf("its llm.c header has version %d at offset 4, and only version %d goes with the magic number %d", version, format.version, magic)
	case known && size < l.byteOf(count):
		return layout{}, fmt.Errorf("it is shorter than its header says: %d tokens need %d bytes, and it ends at offset %d; copy or make it again", count, l.byteOf(count), size)
	case known:
		l.spare = size - l.byteOf(count)
		return l, nil
	case swapped:
		return layout{}, errors.New("its llm.c header is big-endian; write it little-endian")
	case foreignKind(head, true) != "":
		return layout{}, fmt.Errorf("it is %s, not bare uint16 tokens or an llm.c token file", foreignKind(head, true))
	case size%2 != 0:
		return layout{}, fmt.Errorf("with no llm.c header it must be uint16 tokens, but it ends inside one at offset %d; if it is text, set data.format to bytes", size)
	}
	return layout{width: 2, count: size / 2}, nil
}

// foreignKind names the files that are mistaken for data. If sure is set, it
// trusts only marks that are too long to be the first tokens by chance.
func foreignKind(head []byte, sure bool) string {
	for _, kind := range []struct{ mark, name string }{
		{"\x93NUMPY", "a NumPy array (write it with tofile, not save)"},
		{"version https://git-lfs", "a Git LFS pointer (run git lfs pull)"},
		{"<!DOCTYPE html", "a web page"},
		{"PK\x03\x04", "a zip archive or a PyTorch file"},
		{"PAR1", "a Parquet file"},
		{"\x28\xb5\x2f\xfd", "a zstd file"},
		{"\xfd7zXZ\x00", "an xz file"},
		{"\x1f\x8b\x08", "a gzip file"},
		{"\xff\xfe", "UTF-16 text"},
		{"\xfe\xff", "UTF-16 text"},
		{"\x88\xd8\x34\x01", "an llm.c token file (set data.format to tokens)"},
		{"\xa1\xd9\x34\x01", "an llm.c token file (set data.format to tokens)"},
		{"\xc6\xd7\x34\x01", "llm.c's model weights"},
		{"\x8a\xd8\x34\x01", "an llm.c multiple-choice file"},
	} {
		if strings.HasPrefix(string(head), kind.mark) && (!sure || len(kind.mark) >= 4) {
			return kind.name
		}
	}
	return ""
}
