package api

// foreignRoutes serves the protocols of other sandboxes.
func (s *server) foreignRoutes() {}
