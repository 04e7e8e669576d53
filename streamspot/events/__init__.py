"""Sound event detection by latent perceptual indexing (LPI).

After Kim, Sundaram, Georgiou and Narayanan, "Acoustic stopwords for unstructured audio information
retrieval": frames are quantized to codebook words, stopwords are removed, a window's term
frequencies are folded into an SVD's latent space, and an SVM classifies the resulting vector.
"""
