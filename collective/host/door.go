package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// spareHandshakes is how many strangers may be mid-handshake before the oldest
// connection is dropped. It bounds their memory and descriptors.
const spareHandshakes = 64

// door is a rank's listeners, which are open only while its group forms.
type door struct {
	card      card
	secret    []byte
	listeners []net.Listener

	mu       sync.Mutex
	unproven []net.Conn // oldest first
	closed   bool
}

// listen opens a door for the rank that the outermost group calls name.
func listen(ctx context.Context, cfg Config, name int) (*door, error) {
	config := net.ListenConfig{}
	config.SetMultipathTCP(false)
	if cfg.ReusePort {
		config.Control = func(_, _ string, raw syscall.RawConn) error {
			return setOption(raw, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
		}
	}
	tcp, err := config.Listen(ctx, "tcp", net.JoinHostPort(cmp.Or(cfg.Addr, "127.0.0.1"), strconv.Itoa(cfg.Port)))
	if err != nil {
		return nil, err
	}
	d := &door{secret: cfg.Secret, listeners: []net.Listener{tcp}}
	if tcp.Addr().(*net.TCPAddr).IP.IsUnspecified() {
		d.close()
		return nil, fmt.Errorf("other ranks cannot dial %s; give the address of one interface", cfg.Addr)
	}
	// A name in the abstract namespace is not a file, so nothing outlives the
	// process. If listening fails, peers find nobody there and use TCP.
	d.card = card{Protocol: protocol, Rank: name, TCP: tcp.Addr().String(), Unix: "@drover-" + rand.Text(), Nonce: newNonce()}
	if local, err := net.Listen("unix", d.card.Unix); err == nil {
		d.listeners = append(d.listeners, local)
	}
	d.card.Proof = sign(cfg.Secret, "card", d.card.Nonce)
	hostName := ""
	if cfg.Hosts != nil {
		hostName = cfg.Hosts[name]
	}
	d.card.locate(hostName)
	return d, nil
}

// serve hands admit each connection that proves the secret.
func (d *door) serve(world int, admit func(net.Conn, hello)) {
	for _, l := range d.listeners {
		go func() {
			for {
				conn, err := l.Accept()
				switch {
				case errors.Is(err, net.ErrClosed):
					return
				case err != nil: // out of descriptors, for now
					time.Sleep(10 * time.Millisecond)
				case d.hold(conn, 2*world+spareHandshakes):
					go d.vet(conn, admit)
				}
			}
		}()
	}
}

func (d *door) hold(conn net.Conn, limit int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		conn.Close()
		return false
	}
	if len(d.unproven) >= limit {
		d.unproven[0].Close()
		d.unproven = slices.Delete(d.unproven, 0, 1)
	}
	d.unproven = append(d.unproven, conn)
	return true
}

func (d *door) vet(conn net.Conn, admit func(net.Conn, hello)) {
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout)) // fails only on a closed connection, as the rest then does
	h, reply, err := challenge(conn, d.secret, d.card.Nonce)
	// The dialer counts on the connection once it has the reply, so it must be
	// safe from being pushed out by then.
	d.mu.Lock()
	d.unproven = slices.DeleteFunc(d.unproven, func(other net.Conn) bool { return other == conn })
	d.mu.Unlock()
	if err == nil {
		_, err = conn.Write(reply)
	}
	if err != nil {
		conn.Close()
		return
	}
	admit(conn, h)
}

func (d *door) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	for _, l := range d.listeners {
		l.Close()
	}
	for _, conn := range d.unproven {
		conn.Close()
	}
}
