package worker

import "context"

// RunLate is Run with the timing of a GPU: no step's report is read before the
// next step has been queued.
func RunLate(m Model, args []string) error {
	return run(context.Background(), m, args, &trainer{alwaysLate: true})
}
