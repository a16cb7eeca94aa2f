#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>

namespace sortie {

// Succeeds if `action` throws an Error whose text has all of `parts`.
template <typename Error, typename Action>
testing::AssertionResult throws_with(Action action, std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string text = error.what();
    for (const std::string_view part : parts) {
      if (text.find(part) == std::string::npos) {
        return testing::AssertionFailure() << "no \"" << part << "\" in: " << text;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace sortie
