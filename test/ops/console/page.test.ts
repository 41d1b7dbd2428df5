// The suites lie in page/, and are gathered here so that they share one browser.
import { describe } from 'vitest'
import { has } from '../../../harness/programs.js'
import { shareBrowser } from '../../support/console.js'
import { LONG } from '../../support/long.js'
import { dialogs } from './page/dialogs.js'
import { finding } from './page/finding.js'
import { keepingCurrent } from './page/keeping-current.js'
import { many } from './page/many.js'
import { operations } from './page/operations.js'
import { operators } from './page/operators.js'
import { report } from './page/report.js'
import { settling } from './page/settling.js'
import { wording } from './page/wording.js'

describe.skipIf(!has('chromium'))('the console, in Chromium', () => {
  shareBrowser()
  describe('settling one key', settling)
  describe('settling many', many)
  describe('operators and repairs', operators)
  describe('the roll-out report', report)
  describe('keeping current', keepingCurrent)
  describe('finding keys', finding)
  describe('operations that take days', operations)
  describe('dialogs', LONG, dialogs)
  describe('words and layout', LONG, wording)
})
