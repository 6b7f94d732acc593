// Package preflight lets the launcher ask package worker about a job before any
// rank starts, which is no part of worker's public interface.
package preflight

// Check finds what worker.Run would refuse in the config, the model's data and
// the checkpoints in out, without a device and without changing anything. model is
// a worker.Model, config is the job as the launcher hands it to its ranks, and
// resumeFrom is a step to go back to, or 0.
//
// It returns the settings in which all hosts must agree, and any warnings.
// Importing package worker sets it.
var Check func(model any, config []byte, resumeFrom int) (identity map[string]string, warnings []string, err error)
