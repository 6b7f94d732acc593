package host

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math/bits"
	"os"

	"golang.org/x/sys/unix"
)

// protocol changes with anything that two ranks must agree on: the handshake, the
// layout of shared memory, and who sends what to whom.
const protocol = 1

const maxCardBytes = 1000

// card is what a rank tells the others before they connect.
type card struct {
	Protocol int         `json:"protocol"`
	Rank     int         `json:"rank"` // in the outermost group
	TCP      string      `json:"tcp"`
	Unix     string      `json:"unix"`
	Nonce    []byte      `json:"nonce"` // fresh for each group, so that no other can join it
	Proof    []byte      `json:"proof"` // turns a wrong secret into an error rather than a timeout
	Host     string      `json:"host"`  // equal for ranks that share memory
	Kernel   string      `json:"kernel"`
	Cores    unix.CPUSet `json:"cores"`
}

// locate fills in where this process runs. Where /proc is absent, the names of
// the hosts decide alone.
func (c *card) locate(hostName string) {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	c.Kernel = digest(string(boot))
	c.Host = digest(string(boot) + "\x00" + namespace + "\x00" + hostName)
	_ = unix.SchedGetaffinity(0, &c.Cores) // with no cores known, the rank never spins
}

func digest(s string) string {
	sum := sha256.Sum256([]byte(s))
	return hex.EncodeToString(sum[:12])
}

func (c *card) encode() []byte {
	data, _ := json.Marshal(c) // numbers and strings always encode
	return data
}

// decodeCard's errors follow the words "rank N".
func decodeCard(data, secret []byte) (card, error) {
	var c card
	if len(data) > maxCardBytes {
		return c, fmt.Errorf("sent an address of %d bytes; the limit is %d", len(data), maxCardBytes)
	}
	if err := json.Unmarshal(data, &c); err != nil {
		return c, fmt.Errorf("sent an unreadable address: %w", err)
	}
	if c.Protocol != protocol {
		return c, fmt.Errorf("speaks protocol %d and this rank %d; run one version of Drover on all hosts", c.Protocol, protocol)
	}
	if !hmac.Equal(c.Proof, sign(secret, "card", c.Nonce)) {
		return c, errors.New("has another secret; give all hosts the same one")
	}
	return c, nil
}

// crowded reports whether the ranks on this rank's machine outnumber their cores.
func crowded(rank int, cards []card) bool {
	var all unix.CPUSet
	ranks, cores := 0, 0
	for _, c := range cards {
		if c.Kernel == cards[rank].Kernel {
			ranks++
			for i := range all {
				all[i] |= c.Cores[i]
			}
		}
	}
	for _, word := range all {
		cores += bits.OnesCount64(uint64(word))
	}
	return ranks > cores
}
