package gpt

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
)

// gpt2Vocab is the size of GPT-2's own vocabulary, whose last token ends a text.
const gpt2Vocab = 50257

// HuggingFace returns the config.json with which transformers loads the model's fp32 weights.
func (c Config) HuggingFace() []byte {
	var endOfText any // null: the default, 50256, would lie outside another vocabulary
	if c.Vocab == gpt2Vocab {
		endOfText = gpt2Vocab - 1
	}
	text, err := json.MarshalIndent(map[string]any{
		"architectures": []string{"GPT2LMHeadModel"}, "model_type": "gpt2", "torch_dtype": "float32",
		"n_layer": c.Layers, "n_embd": c.Width, "n_head": c.Heads, "n_positions": c.Context, "n_ctx": c.Context, "vocab_size": c.Vocab,
		"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "initializer_range": 0.02, "tie_word_embeddings": true,
		"attn_pdrop": json.Number("0.0"), "embd_pdrop": json.Number("0.0"), "resid_pdrop": json.Number("0.0"),
		"bos_token_id": endOfText, "eos_token_id": endOfText,
	}, "", "  ")
	if err != nil {
		panic(err) // the values above are all plain
	}
	return append(text, '\n')
}

const maxHuggingFaceConfigBytes = 1 << 20

// checkHuggingFace compares c with the config.json at path, if there is one,
// on what the shapes of the weights cannot show.
func (c Config) checkHuggingFace(path string) error {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer f.Close()
	if err := c.compareHuggingFace(io.LimitReader(f, maxHuggingFaceConfigBytes)); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func (c Config) compareHuggingFace(r io.Reader) error {
	theirs := struct {
		Type       string  `json:"model_type"`
		Heads      int     `json:"n_head"`
		Activation string  `json:"activation_function"`
		Epsilon    float64 `json:"layer_norm_epsilon"`
		Scaled     bool    `json:"scale_attn_weights"`
		ByLayer    bool    `json:"scale_attn_by_inverse_layer_idx"`
	}{Heads: c.Heads, Activation: "gelu_new", Epsilon: 1e-5, Scaled: true}
	if err := json.NewDecoder(r).Decode(&theirs); err != nil {
		return fmt.Errorf("%w; mend it, or move it away from the weights", err)
	}
	switch {
	case theirs.Type != "" && theirs.Type != "gpt2":
		return fmt.Errorf("model_type is %q, and only gpt2 can be read", theirs.Type)
	case theirs.Heads != c.Heads:
		return fmt.Errorf("n_head is %d, but model.heads is %d; set model.heads to %d", theirs.Heads, c.Heads, theirs.Heads)
	case !slices.Contains([]string{"gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"}, theirs.Activation):
		return fmt.Errorf("activation_function is %q, and only the tanh GELU (gelu_new) is computed", theirs.Activation)
	case float32(theirs.Epsilon) != 1e-5:
		return fmt.Errorf("layer_norm_epsilon is %g, and only 1e-05 is computed", theirs.Epsilon)
	case !theirs.Scaled || theirs.ByLayer:
		return errors.New("scale_attn_weights must be true and scale_attn_by_inverse_layer_idx false, as in GPT-2")
	}
	return nil
}
