package host

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"
)

// The handshake is three messages of fixed size:
//
//	listener: challenge
//	dialer:   rank, purpose, its own challenge, signature
//	listener: signature
//
// Both signatures cover both challenges and the nonce on the listener's card. So
// neither can be replayed, reflected, or used on another rank or group.
const (
	nonceBytes       = 16
	helloBytes       = 4 + 1 + nonceBytes
	handshakeTimeout = time.Minute
)

var errStranger = errors.New("the other end does not know the secret")

type purpose byte

const (
	forControl purpose = iota
	forData
)

// hello is what a dialer says about itself.
type hello struct {
	rank int
	use  purpose
}

func sign(secret []byte, role string, parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, secret)
	mac.Write([]byte("drover host " + role + "\x00"))
	for _, part := range parts {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

func newNonce() []byte {
	nonce := make([]byte, nonceBytes)
	rand.Read(nonce)
	return nonce
}

// greet is the dialer's side.
func greet(conn net.Conn, secret, nonce []byte, h hello) error {
	if err := conn.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return err
	}
	challenge := make([]byte, nonceBytes)
	if _, err := io.ReadFull(conn, challenge); err != nil {
		return err
	}
	said := append(append(binary.LittleEndian.AppendUint32(nil, uint32(h.rank)), byte(h.use)), newNonce()...)
	if _, err := conn.Write(append(said, sign(secret, "dialer", nonce, challenge, said)...)); err != nil {
		return err
	}
	signature := make([]byte, sha256.Size)
	if _, err := io.ReadFull(conn, signature); err != nil {
		return err
	}
	if !hmac.Equal(signature, sign(secret, "listener", nonce, challenge, said)) {
		return errStranger
	}
	return nil
}

// challenge is the listener's side, all but the last message, which it returns.
func challenge(conn io.ReadWriter, secret, nonce []byte) (h hello, reply []byte, err error) {
	asked := newNonce()
	if _, err := conn.Write(asked); err != nil {
		return h, nil, err
	}
	answer := make([]byte, helloBytes+sha256.Size)
	if _, err := io.ReadFull(conn, answer); err != nil {
		return h, nil, err
	}
	said := answer[:helloBytes]
	if !hmac.Equal(answer[helloBytes:], sign(secret, "dialer", nonce, asked, said)) {
		return h, nil, errStranger
	}
	h = hello{rank: int(binary.LittleEndian.Uint32(said)), use: purpose(said[4])}
	return h, sign(secret, "listener", nonce, asked, said), nil
}
