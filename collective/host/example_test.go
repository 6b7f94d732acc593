package host_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device/cpu"
)

// A larger group also needs Rank, Secret and Exchange, as in the example of
// package collective.
func ExampleConnect() {
	transport, err := host.Connect(context.Background(), host.Config{World: 1})
	if err != nil {
		log.Fatal(err)
	}
	comm, err := collective.New(cpu.Open(), transport)
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()
	fmt.Println(comm.Name(), comm.Rank(), comm.World())
	// Output: host 0 1
}
