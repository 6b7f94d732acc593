package tokens_test

import (
	"fmt"
	"log"

	"github.com/drover-ml/drover/worker/tokens"
)

// Rank 1 of 2 reads its share of a step's batch. The samples of a step are the
// same however many ranks share them.
func Example() {
	const context, batch, rank, world = 8, 4, 1, 2
	corpus, err := tokens.Open(tokens.Config{Train: []string{"testdata/alphabet.txt"}, Context: context, Vocab: 256})
	if err != nil {
		log.Fatal(err)
	}
	defer corpus.Close()

	step, window := 1, make([]int32, context+1)
	for i := rank; i < batch; i += world {
		if err := corpus.Train(int64((step-1)*batch+i), window); err != nil {
			log.Fatal(err)
		}
		fmt.Printf("inputs %s, targets %s\n", string(window[:context]), string(window[1:]))
	}
	// Output:
	// inputs zABCDEFG, targets ABCDEFGH
	// inputs HIJKLMNO, targets IJKLMNOP
}
