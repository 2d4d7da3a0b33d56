"""Speed, as ratios between contenders measured in one run: `nox -s bench`."""
