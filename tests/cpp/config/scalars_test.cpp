#include "engine/config/yaml/scalars.h"

#include <cmath>
#include <cstdlib>
#include <locale>

#include <rapidcheck.h>

#include "tests/cpp/support/errors.h"

namespace shardline::config {
namespace {

using namespace std::chrono_literals;
using tests::throws_with_message;

Value make_scalar(std::string_view text) {
  return {.kind = Value::Kind::kScalar, .text = std::string(text)};
}

TEST(Scalars, ParsesEveryNumberFormatAsDecimal) {
  for (const char* text : {"1000", "1_000", "1e3", "1.0E+3", "+1000", "01000", "1000.", ".1e4"}) {
    EXPECT_EQ(parse_double(make_scalar(text)), 1000) << text;
    EXPECT_EQ(parse_int64(make_scalar(text)), 1000) << text;
  }
  EXPECT_EQ(parse_double(make_scalar("1e-4")), 1e-4);
}

TEST(Scalars, FiniteDoublesRoundTripExactly) {
  EXPECT_TRUE(rc::check([](double number) {
    RC_PRE(std::isfinite(number));
    RC_ASSERT(parse_double(make_scalar(fmt::format("{}", number))) == number);
  }));
}

TEST(Scalars, RejectsMalformedAndNonFiniteNumbers) {
  for (const char* text : {"", "nan", ".nan", "inf", "-Infinity", "1e999", "1e-999", "1e", "1x",
                           "0x10", "0,5", "1,000", "1 000", "_1", "1_", "1__0", "+-1", "true"}) {
    EXPECT_THROW(parse_double(make_scalar(text)), InvalidValueError) << text;
  }
}

TEST(Scalars, IntegersAreNeverRoundedOrWrapped) {
  EXPECT_THAT([] { parse_int64(make_scalar("2.5")); },
              throws_with_message<InvalidValueError>("must be an integer"));
  EXPECT_THAT([] { parse_int64(make_scalar("9007199254740993")); },
              throws_with_message<InvalidValueError>("out of range"));
  EXPECT_THAT([] { parse_int(make_scalar("4294967298")); },
              throws_with_message<InvalidValueError>("out of range"));
}

TEST(Scalars, ParsingIsLocaleIndependent) {
  struct GermanPunctuation : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  const std::locale previous_locale =
      std::locale::global(std::locale(std::locale(), new GermanPunctuation));
  EXPECT_EQ(parse_double(make_scalar("1.500")), 1.5);
  std::locale::global(previous_locale);
}

TEST(Scalars, SizesDistinguishBinaryAndDecimalUnits) {
  EXPECT_EQ(parse_size(make_scalar("8GiB")), kGiB * 8);
  EXPECT_EQ(parse_size(make_scalar("1.5gib")), kMiB * 1536);
  EXPECT_EQ(parse_size(make_scalar("8 GB")), Bytes(8'000'000'000));
  EXPECT_EQ(parse_size(make_scalar("1.1GB")), Bytes(1'100'000'000));
  EXPECT_EQ(parse_size(make_scalar("5e8")), Bytes(500'000'000));
  EXPECT_THAT([] { parse_size(make_scalar("8G")); },
              throws_with_message<InvalidValueError>("8GiB", "8GB"));
  for (const char* text : {"0.5", "GiB", "8 GiB RAM", "1e300", "1e308TiB", "nan GiB"}) {
    EXPECT_THROW(parse_size(make_scalar(text)), InvalidValueError) << text;
  }
}

TEST(Scalars, FormattedSizeParsesToAtLeastOriginalSize) {
  EXPECT_TRUE(rc::check([] {
    const Bytes size(*rc::gen::inRange<std::int64_t>(0, std::int64_t{1} << 44));
    RC_ASSERT(parse_size(make_scalar(to_string(size))).value() >= size.value());
  }));
}

TEST(Scalars, DurationsDefaultToSeconds) {
  EXPECT_EQ(parse_duration(make_scalar("500ms")), 500ms);
  EXPECT_EQ(parse_duration(make_scalar("600s")), 600s);
  EXPECT_EQ(parse_duration(make_scalar("10 min")), 10min);
  EXPECT_EQ(parse_duration(make_scalar("1H")), 1h);
  EXPECT_EQ(parse_duration(make_scalar("1.5")), 1500ms);
  EXPECT_THAT([] { parse_duration(make_scalar("10m")); },
              throws_with_message<InvalidValueError>("ms, s, min and h"));
}

TEST(Scalars, ExpandsOnlyLeadingTilde) {
  setenv("HOME", "/home/ada", /*replace=*/1);
  EXPECT_EQ(parse_path(make_scalar("~")), "/home/ada");
  EXPECT_EQ(parse_path(make_scalar("~/swap")), "/home/ada/swap");
  EXPECT_EQ(parse_path(make_scalar("swap/~")), "swap/~");
  EXPECT_THAT([] { parse_path(make_scalar("~bob/swap")); },
              throws_with_message<InvalidValueError>("full path"));
  unsetenv("HOME");
  EXPECT_THAT([] { parse_path(make_scalar("~/swap")); },
              throws_with_message<InvalidValueError>("HOME is not set"));
}

}  // namespace
}  // namespace shardline::config
