package api

func (s *server) fileRoutes() {}
