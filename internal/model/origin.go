package model

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/drover-ml/drover/internal/config/job"
	"github.com/drover-ml/drover/internal/model/hf"
	"github.com/drover-ml/drover/internal/model/nn"
	"github.com/drover-ml/drover/internal/store/checkpoint"
	"github.com/drover-ml/drover/internal/text/hub"
	"github.com/drover-ml/drover/internal/text/tokenizer"
	"github.com/drover-ml/drover/worker"
)

// origin is where a job's model comes from. Its settings are those that the config
// gives. With init_from, the others are its newest checkpoint's, or before there
// is one those of init_from's config.json. So a job that resumes reads no init_from.
type origin struct {
	downloader
	cfg   *job.Config
	model nn.Model
	state state
	// missing is the error of an init_from that is needed and not there.
	missing error
	// chosen is data.tokenizer, or nil.
	chosen *tokenizer.Tokenizer
	// resumes says that out holds a checkpoint of a built-in model.
	resumes bool
	// run is what that checkpoint remembers of the job, and firstFormat says that its format is version 1.
	run         *checkpoint.Run
	firstFormat bool
}

// Resolve returns a job's model, and completes cfg.Model with its settings. Names on the
// hub get their commits. It reads no weights, and so only warns if they are missing.
func Resolve(ctx context.Context, cfg *job.Config, progress io.Writer) (nn.Model, error) {
	o, err := resolve(ctx, cfg, progress)
	if err != nil {
		return nil, err
	}
	if o.missing != nil {
		fmt.Fprintln(progress, "warning:", o.missing, "(so the sizes are the config's own)")
	}
	var old job.Config
	if from := cfg.Model.InitFrom; from != "" && o.run != nil && json.Unmarshal(o.run.Config, &old) == nil && old.Model.InitFrom != from {
		fmt.Fprintf(progress, "warning: the sizes are those of the checkpoint in %s, not of model.init_from; for its sizes, choose another out\n", cfg.Out)
	}
	return o.model, nil
}

func resolve(ctx context.Context, cfg *job.Config, progress io.Writer) (*origin, error) {
	o := &origin{downloader: downloader{ctx, progress}, cfg: cfg}
	return o.complete(o.recall())
}

// complete finds the model. base holds the settings of the checkpoint that is resumed, or is nil.
func (o *origin) complete(base *job.Model) (*origin, error) {
	cfg := o.cfg
	if err := cfg.CheckArch(names()); err != nil {
		return nil, err
	}
	cfg.Model.InitFrom = pinned(cfg.Model.InitFrom, o.state.Source)
	var err error
	if cfg.Model.InitFrom != "" && !o.resumes {
		if base, err = o.readInitFrom(); err != nil {
			return nil, cfg.Errorf("model.init_from", "%w", err)
		}
	}
	given := cfg.Model
	if given.InitFrom == "" || base == nil {
		base = &given
	}
	if err := o.chooseTokenizer(); err != nil {
		return nil, err
	}
	if o.chosen != nil {
		base.Vocab = max(base.Vocab, o.chosen.Size())
	}
	settings, err := cfg.ModelOver(*base)
	if err != nil {
		return nil, err
	}
	if o.model, err = New(settings); err != nil {
		return nil, cmp.Or(o.missing, cfg.Errorf("model", "%w", err))
	}
	if cfg.FP8() && o.missing == nil { // otherwise the sizes are not yet known
		if err := nn.CheckFP8(o.model); err != nil {
			return nil, cfg.Errorf("precision", "%w", err)
		}
	}
	cfg.Model = o.model.Settings()
	cfg.Model.InitFrom, cfg.Model.Recompute = given.InitFrom, given.Recompute
	return o, nil
}

// recall takes the state from the newest checkpoint whose description can be read,
// and returns its settings, or nil. What is wrong with a checkpoint is reported when it is loaded.
func (o *origin) recall() *job.Model {
	for step := checkpoint.Latest(o.cfg.Out); step > 0; step = checkpoint.Before(o.cfg.Out, step) {
		r, err := checkpoint.Open(o.cfg.Out, step)
		if err != nil {
			continue
		}
		t := Trained{Reader: r}
		if errors.Join(t.describe(), r.Close()) == nil && t.Model != nil {
			settings := t.Model.Settings()
			o.state, o.resumes, o.run, o.firstFormat = t.state, true, r.Run, r.Version == 1
			return &settings
		}
	}
	return nil
}

// readInitFrom fills the state from init_from, and returns the settings in its config.json, or nil.
func (o *origin) readInitFrom() (*job.Model, error) {
	from, err := o.locate(&o.cfg.Model.InitFrom, hub.Config)
	if err != nil {
		return nil, err
	}
	o.state.Source = onHub(o.cfg.Model.InitFrom)
	if _, err := os.Stat(from); err != nil {
		o.missing = o.cfg.Errorf("model.init_from", "%w; a model on Hugging Face's hub is written hf://ORG/NAME", err)
		return nil, nil
	}
	dir := hf.Folder(from)
	if err := o.state.readTokenizer(dir); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, hf.ConfigFile)
	file, err := hf.ReadConfig(path)
	if file == nil {
		return nil, err
	}
	o.state.Config = map[string]json.RawMessage{}
	for _, key := range carriedKeys {
		if file.Present(key) {
			o.state.Config[key] = file.Raw(key)
		}
	}
	if generation, err := hf.ReadConfig(filepath.Join(dir, hf.GenerationFile)); err != nil {
		// Training does not need it.
		o.cfg.Warnings = append(o.cfg.Warnings, fmt.Sprintf("%v; an export will go without that file", err))
	} else if generation != nil {
		o.state.Generation = generation.Text()
	}
	if o.state.Source == "" && o.fitsAsGiven() {
		return nil, nil
	}
	settings, err := o.settingsIn(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &settings, nil
}

// fitsAsGiven reports whether the config's own defaults make a model of the default
// architecture that init_from fits. Such a config has always meant that model.
func (o *origin) fitsAsGiven() bool {
	m, err := New(o.cfg.Model)
	if err != nil || m.Settings().Arch != "" {
		return false
	}
	w, err := m.OpenWeights(o.cfg.Model.InitFrom)
	return err == nil && w.Close() == nil
}

func (o *origin) settingsIn(file *hf.Config) (job.Model, error) {
	given := o.cfg.Model.Arch
	a, err := lookUp(hf.Get(file, "model_type", given))
	if err != nil {
		return job.Model{}, fmt.Errorf("its model_type %w", err)
	}
	if cmp.Or(given, a.Name) != a.Name {
		return job.Model{}, fmt.Errorf("its model_type is %s, but model.arch is %s; remove model.arch", a.Name, given)
	}
	if file.Has("quantization_config") {
		file.Refuse("quantization_config", "quantized weights are not implemented; start from the unquantized model")
	}
	return a.Read(file)
}

// openWeights opens init_from's weights.
func (o *origin) openWeights() (*hf.Weights, error) {
	if o.missing != nil {
		return nil, o.missing
	}
	var w *hf.Weights
	source := o.cfg.Model.InitFrom
	path, err := o.locate(&source, hub.Model)
	if err == nil {
		w, err = o.model.OpenWeights(path)
	}
	if err != nil {
		return nil, o.cfg.Errorf("model.init_from", "%w", err)
	}
	if o.state.Vocab = 0; w.Vocab() < o.cfg.Model.Vocab {
		o.state.Vocab = w.Vocab()
	}
	return w, nil
}

func (o *origin) warnOfContext(j *worker.Job) {
	var longest int
	if json.Unmarshal(o.state.Config[longestKey], &longest) == nil && longest > 0 && o.cfg.Model.Context > longest {
		j.Warn(fmt.Sprintf("model.context is %d, but init_from was made for at most %d tokens, and will have to learn the positions beyond", o.cfg.Model.Context, longest))
	}
}
