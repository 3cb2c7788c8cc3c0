"""Takes the images that a request holds to the model. Nothing is ever fetched."""
