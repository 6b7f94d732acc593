package job

import _ "embed"

// Template is a commented train.yaml that runs as it is.
//
//go:embed template.yaml
var Template string
