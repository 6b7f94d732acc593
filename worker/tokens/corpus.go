// Package tokens serves windows of text or of token files to a language model.
//
// The files of a corpus are joined end to end into one sequence of tokens.
// Which window a sample gets depends only on the data, the context, the seed
// and the sample's index in the whole job. So a job sees the same batches on
// any number of ranks, and resumes from one number.
//
// Files are mapped as they are needed, and never loaded. Every token is checked
// against the vocabulary as it is served.
package tokens

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"
)

// Config describes a corpus. Its first five fields are those of the data
// section of train.yaml.
type Config struct {
	// Train and Val hold files, folders and globs, in which ** stands for any
	// folders. Folders are read recursively, in sorted order, leaving out names
	// that begin with a dot.
	Train, Val []string
	// Include keeps, of the files found in folders, those whose name matches
	// one of these patterns. With none it keeps all.
	Include []string
	// Format is "bytes", "tokens" (llm.c's or nanoGPT's files), or "auto" or "":
	// a .bin file named directly or by a glob is tokens, and all else is bytes.
	Format string
	// ValFraction holds out the end of Train, if there is no Val.
	ValFraction float64

	// Context is the number of tokens that a model reads. A window has one
	// more, since each token's target is the next.
	Context int
	// Vocab is more than every valid token.
	Vocab int
	// Seed decides the order of the training windows.
	Seed int64
	// MaxValWindows, if above 0, thins validation to that many windows, evenly spread.
	MaxValWindows int
}

// Corpus is open data. It is safe for concurrent use.
type Corpus struct {
	config      Config
	train, val  split
	maps        mappings
	fingerprint string
	warnings    []string
}

// split is a range of the tokens of some files.
type split struct {
	key          string // in train.yaml
	files        []file
	first, count int64
}

// configError is the fault of a key of train.yaml.
type configError struct {
	key string
	error
}

func (e configError) Unwrap() error { return e.error }

// ConfigKey lets the reader of the config add its file and line.
func (e configError) ConfigKey() string { return e.key }

// Open lists the files of a corpus, and reads their headers and a sample of
// their tokens. Its time grows with the number of files, not with their size.
func Open(config Config) (*Corpus, error) {
	switch {
	case config.Context < 1 || config.Context >= math.MaxInt32 || config.Vocab < 1 || config.Vocab > math.MaxInt32:
		return nil, fmt.Errorf("the context (%d) and the vocabulary (%d) must be positive 32-bit numbers", config.Context, config.Vocab)
	case !slices.Contains([]string{"", "auto", "bytes", "tokens"}, config.Format):
		return nil, configError{"data.format", fmt.Errorf("the format is %q; want auto, bytes or tokens", config.Format)}
	case !(config.ValFraction >= 0 && config.ValFraction < 1):
		return nil, configError{"data.val_fraction", fmt.Errorf("the share held out is %v; want at least 0 and less than 1", config.ValFraction)}
	}
	c := &Corpus{config: config}
	err := c.divide()
	if err == nil {
		err = c.survey()
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	if config.MaxValWindows <= 0 && c.val.count > manyValTokens {
		c.warnf("each evaluation reads all %d million held-out tokens, and training waits for it; "+
			"set eval.windows, such as to 1024, to read an even sample of them", c.val.count/1_000_000)
	}
	return c, nil
}

// manyValTokens is far more than a steady validation loss needs. The default
// tenth of a large corpus can take longer to evaluate than the job takes to train.
const manyValTokens = 20_000_000

// divide finds the training and the validation tokens.
func (c *Corpus) divide() (err error) {
	if c.train, err = c.openSplit("data.train", c.config.Train); err != nil {
		return err
	}
	if len(c.config.Val) > 0 {
		if c.val, err = c.openSplit("data.val", c.config.Val); err != nil {
			return err
		}
		c.warnOfLeak()
	} else if share := c.config.ValFraction; share > 0 {
		all, window := c.train.count, int64(c.config.Context)+1
		cut := int64((1 - share) * float64(all))
		c.val = c.train
		c.train.count, c.val.first, c.val.count = cut, cut, all-cut
		if min(cut, all-cut) < window {
			return configError{"data.train", fmt.Errorf("the data is too short: a val_fraction of %v splits its %d tokens into %d for training and %d for validation, "+
				"and each needs context + 1 = %d; add data, or set data.val_fraction to 0 to train without evaluation", share, all, cut, all-cut, window)}
		}
	}
	return nil
}

func (c *Corpus) openSplit(key string, paths []string) (split, error) {
	files, err := c.list(paths)
	if err == nil {
		err = c.describe(files)
	}
	if err != nil {
		return split{}, configError{key, err}
	}
	s := split{key: key, files: slices.DeleteFunc(files, func(f file) bool { return f.count == 0 })}
	for i := range s.files {
		s.files[i].first = s.count
		s.count += s.files[i].count
	}
	if s.count <= int64(c.config.Context) {
		return split{}, configError{key, fmt.Errorf("the data is too short: it has %d tokens, and one window needs context + 1 = %d", s.count, c.config.Context+1)}
	}
	return s, nil
}

func (c *Corpus) warnOfLeak() {
	held := map[fileID]bool{}
	for _, f := range c.val.files {
		held[f.id] = true
	}
	if i := slices.IndexFunc(c.train.files, func(f file) bool { return held[f.id] }); i >= 0 {
		c.warnf("%s is both training and validation data, so the validation loss will flatter the model", c.train.files[i].path)
	}
}

func (c *Corpus) warnf(format string, args ...any) {
	const most = 10
	if warning := fmt.Sprintf(format, args...); len(c.warnings) < most && !slices.Contains(c.warnings, warning) {
		c.warnings = append(c.warnings, warning)
	}
}

// Train fills window, of Context + 1 tokens, for the sample with the given
// index in the whole job. Indices count from 0 and have no end: each pass over
// the data visits every part of it, in a new order and cut at new places.
func (c *Corpus) Train(sample int64, window []int32) error {
	if sample < 0 || len(window) != c.config.Context+1 {
		return fmt.Errorf("cannot read sample %d into %d tokens; want an index from 0, and context + 1 = %d", sample, len(window), c.config.Context+1)
	}
	return c.read(&c.train, windowStart(c.config.Seed, sample, c.train.count, c.config.Context), window)
}

// ValWindows returns the number of validation windows; 0 means no evaluation.
func (c *Corpus) ValWindows() int {
	all := c.allValWindows()
	if most := c.config.MaxValWindows; most > 0 {
		return min(all, most)
	}
	return all
}

func (c *Corpus) allValWindows() int { return int(max(0, c.val.count-1) / int64(c.config.Context)) }

// Val fills window, of Context + 1 tokens, with validation window i. No token
// is a target twice; fewer than Context at the end are never one.
func (c *Corpus) Val(i int, window []int32) error {
	if i < 0 || i >= c.ValWindows() || len(window) != c.config.Context+1 {
		return fmt.Errorf("cannot read validation window %d into %d tokens; there are %d, of context + 1 = %d", i, len(window), c.ValWindows(), c.config.Context+1)
	}
	return c.read(&c.val, spread(int64(i), int64(c.ValWindows()), int64(c.allValWindows()))*int64(c.config.Context), window)
}

// TrainTokens returns the length of the training data.
func (c *Corpus) TrainTokens() int64 { return c.train.count }

// ValTokens returns the length of the validation data.
func (c *Corpus) ValTokens() int64 { return c.val.count }

// Fingerprint stands for the data: the lengths of its files, where it is split,
// and a sample of its tokens. Names, places and times of files do not count.
func (c *Corpus) Fingerprint() string { return c.fingerprint }

// Warnings returns what Open found odd, for the user to see.
func (c *Corpus) Warnings() []string { return slices.Clone(c.warnings) }

// Close releases the files.
func (c *Corpus) Close() error { return c.maps.close() }

// read fills dst from a place in a split.
func (c *Corpus) read(s *split, at int64, dst []int32) error {
	at += s.first
	for i := s.fileAt(at); len(dst) > 0; i++ {
		f := &s.files[i]
		part := dst[:min(int64(len(dst)), f.first+f.count-at)]
		if err := c.maps.read(f, at-f.first, part); err != nil {
			return err
		}
		for j, token := range part {
			if uint32(token) >= uint32(c.config.Vocab) {
				index := at - f.first + int64(j)
				return fmt.Errorf("%s: token %d at offset %d (byte %d) is beyond the vocabulary of %d; raise model.vocab, or check the file and data.format",
					f.path, uint32(token), index, f.byteOf(index), c.config.Vocab)
			}
		}
		at, dst = at+int64(len(part)), dst[len(part):]
	}
	return nil
}

// fileAt returns the index of the file that holds a token.
func (s *split) fileAt(token int64) int {
	return sort.Search(len(s.files), func(i int) bool { return s.files[i].first > token }) - 1
}
