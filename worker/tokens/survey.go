package tokens

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash"

	"github.com/drover-ml/drover/device"
)

// The sample of each split. Checkpoints keep the fingerprint, so changing these
// would tell every job that resumes that its data has changed.
const (
	sampleBlocks = 256
	blockTokens  = 4096
)

// survey reads a sample of the tokens, to check them and to make the fingerprint.
func (c *Corpus) survey() error {
	digest := sha256.New()
	for _, s := range []*split{&c.train, &c.val} {
		sizes := []int64{s.first, s.count, int64(len(s.files))}
		for _, f := range s.files {
			sizes = append(sizes, f.count)
		}
		if err := binary.Write(digest, binary.LittleEndian, sizes); err != nil {
			return err
		}
		if err := c.sample(s, digest); err != nil {
			return configError{s.key, err}
		}
	}
	c.fingerprint = hex.EncodeToString(digest.Sum(nil)[:16])
	return nil
}

// sample reads blocks spread evenly from a split's first token to its last.
// They cover all of a short split.
func (c *Corpus) sample(s *split, digest hash.Hash) error {
	block := make([]int32, min(blockTokens, s.count))
	blocks := min(sampleBlocks, (s.count+blockTokens-1)/blockTokens)
	var previous *file
	for i := range blocks {
		at := spread(i, max(1, blocks-1), s.count-int64(len(block)))
		if err := c.read(s, at, block); err != nil {
			return err
		}
		digest.Write(device.Elements[byte](device.Of(block)))
		if f := &s.files[s.fileAt(s.first+at)]; f != previous {
			c.inspect(f, block[:min(int64(len(block)), f.first+f.count-s.first-at)])
			previous = f
		}
	}
	return nil
}

// inspect warns of a file that can be read, but hardly as its maker meant.
func (c *Corpus) inspect(f *file, tokens []int32) {
	if !f.isTokens {
		head, _ := readHead(f.path) // it was read a moment ago, and this is only advice
		if kind := foreignKind(head, false); kind != "" {
			c.warnf("%s looks like %s, and is read as raw bytes", f.path, kind)
		}
		return
	}
	var seen [2]int32 // at even and at odd places
	for i, token := range tokens {
		seen[i%2] |= token
	}
	if f.header == 0 && len(tokens) >= 64 && (seen[0] == 0) != (seen[1] == 0) {
		c.warnf("every second token of %s is 0: it is read as uint16, and wider tokens need llm.c's header", f.path)
	}
}
