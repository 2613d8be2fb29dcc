"""Signal processing: spectra, resampling, units, spans and dead sensors."""
