package main

import "math/rand/v2"

// The data is made up, so that the best possible loss is known. Word w belongs to
// topic w mod topics, which the model is not told. A document has one topic: each
// of its words is from that topic with probability onTopic, and otherwise any word.
const (
	topics  = 8
	length  = 4 // words in a document
	onTopic = 0.7

	validationDocuments = 4000
)

// document returns the words and the topic of a sample. They depend only on its
// number and the seed, so every number of ranks trains on the same data.
func document(seed, sample int64, vocabulary int) (words [length]int, topic int) {
	random := rand.New(rand.NewPCG(uint64(seed), uint64(sample)))
	topic = random.IntN(topics)
	for i := range words {
		words[i] = random.IntN(vocabulary)
		if random.Float64() < onTopic {
			words[i] += topic - words[i]%topics
		}
	}
	return words, topic
}
