from oracle import floats, row, table

POWER = floats(2, 3, 129, low=0)

test_audio = table(
    row("AudioSpectrogram", input=floats(50, 2), window_size=12, stride=7),
    row("AudioSpectrogram", input=floats(16, 1), window_size=16, stride=1, magnitude_squared=True),
    row("AudioSpectrogram", input=floats(5, 1), window_size=16, stride=2),
    row("AudioSpectrogram", input=floats(5), window_size=4, stride=2).fails(),
    row("AudioSpectrogram", input=floats(5, 1), window_size=1, stride=2).fails(),
    row("Mfcc", spectrogram=POWER, sample_rate=16_000).tol(1e-4),
    row(
        "Mfcc",
        spectrogram=POWER * 0,
        sample_rate=8000,
        lower_frequency_limit=0.0,
        filterbank_channel_count=5,
        dct_coefficient_count=5,
    ),
    row("Mfcc", spectrogram=POWER, sample_rate=4000),
    row("Mfcc", spectrogram=POWER, sample_rate=0).fails(),
    row("Mfcc", spectrogram=POWER, sample_rate=8000, dct_coefficient_count=41).fails(),
)
