package nccl

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
)

// prepareEnvironment must run before the process first uses NCCL, which reads
// these variables once.
func prepareEnvironment(cfg Config) error {
	if cfg.ShareGPU {
		// NCCL refuses two ranks with one GPU on one host, and knows a host by this.
		if err := os.Setenv("NCCL_HOSTID", "drover-"+rand.Text()); err != nil {
			return err
		}
	}
	if name := socketInterface(cfg); name != "" && setting("NCCL_SOCKET_IFNAME") == "" {
		return os.Setenv("NCCL_SOCKET_IFNAME", "="+name) // without the "=" it is a prefix
	}
	return nil
}

// socketInterface returns "" to leave the choice to NCCL, which takes the first
// interface that it likes, be it a container's bridge.
func socketInterface(cfg Config) string {
	ip := net.ParseIP(cfg.Addr)
	oneHost := !cfg.manyHosts() && (cfg.Hosts != nil || cfg.World == 1 || cfg.ShareGPU && ip == nil)
	interfaces, _ := net.Interfaces() // without a list there is nothing to choose from
	for _, i := range interfaces {
		if oneHost || ip.IsLoopback() {
			if i.Flags&net.FlagLoopback != 0 {
				return i.Name
			}
			continue
		}
		addrs, _ := i.Addrs()
		for _, addr := range addrs {
			if network, ok := addr.(*net.IPNet); ok && network.IP.Equal(ip) {
				return i.Name
			}
		}
	}
	return ""
}

// setting returns one of NCCL's variables, from where NCCL looks for them.
func setting(name string) string {
	if value := os.Getenv(name); value != "" {
		return value
	}
	home, _ := os.UserHomeDir()
	for _, file := range []string{cmp.Or(os.Getenv("NCCL_CONF_FILE"), filepath.Join(home, ".nccl.conf")), "/etc/nccl.conf"} {
		text, _ := os.ReadFile(file) // most machines have neither
		for line := range strings.Lines(string(text)) {
			if value, ok := strings.CutPrefix(line, name+"="); ok {
				return strings.TrimSpace(value)
			}
		}
	}
	return ""
}

// unusedInfiniBand returns a warning if the machine whose files are under root has
// an active InfiniBand or RoCE port that NCCL does not use. NCCL has no call that
// tells, but it keeps open the verbs device of each adapter that it takes.
func unusedInfiniBand(root, host string) string {
	var active []string
	states, _ := filepath.Glob(filepath.Join(root, "sys/class/infiniband/*/ports/*/state"))
	for _, file := range states {
		if state, _ := os.ReadFile(file); strings.HasSuffix(strings.TrimSpace(string(state)), ": ACTIVE") {
			port := filepath.Dir(file)
			active = append(active, filepath.Base(filepath.Dir(filepath.Dir(port)))+":"+filepath.Base(port))
		}
	}
	if len(active) == 0 {
		return ""
	}
	advice := "check that libibverbs and the adapter's provider are installed, that NCCL_IB_HCA names these ports, and what NCCL_DEBUG=INFO shows"
	devices, _ := filepath.Glob(filepath.Join(root, "dev/infiniband/uverbs*"))
	switch {
	case strings.EqualFold(setting("NCCL_NET"), "socket"):
		advice = "unset NCCL_NET"
	case holdsVerbsDevice(root):
		return ""
	case setting("NCCL_IB_DISABLE") == "1":
		advice = "unset NCCL_IB_DISABLE"
	case len(devices) == 0:
		advice = "there is no /dev/infiniband/uverbs*: pass it into the container, or load the ib_uverbs module"
	}
	return fmt.Sprintf("%s has InfiniBand or RoCE (%s), but NCCL chose TCP sockets, which are much slower; %s", host, strings.Join(active, ", "), advice)
}

func holdsVerbsDevice(root string) bool {
	descriptors, _ := filepath.Glob(filepath.Join(root, "proc/self/fd/*"))
	for _, fd := range descriptors {
		if target, _ := os.Readlink(fd); strings.HasPrefix(target, "/dev/infiniband/uverbs") {
			return true
		}
	}
	return false
}
