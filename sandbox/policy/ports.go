package policy

// TLS names the files with which the namespace's exposed ports are served, if any.
func (n *Namespace) TLS() TLS { return n.config.TLS }
