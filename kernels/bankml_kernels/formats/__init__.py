"""A record and a decoder for each format. `registry` lists them: a kernel that imports one sees no other."""
