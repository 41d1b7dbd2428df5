/** The CSV files of `keys resolve` and `keys mark-taken`. */
import { deepStrictEqual } from 'node:assert'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { test } from 'vitest'
import { scratchFolder } from '../../harness/processes.js'
import { isStorableName } from '../../src/engine/storage/store.js'
import { readForgottenKeys, readVerdicts, worksheetOf } from '../../src/ops/commands/keys-file.js'
import { textCell, textIn } from '../../src/ops/commands/keys-sheet.js'
import { holds, NOT_OURS, name, pieces, text } from '../support/fuzz.js'

const FILE = join(scratchFolder(), 'keys.csv')

function saved(content) {
  writeFileSync(FILE, content)
  return FILE
}

const tempting = pieces(...'01.E+-=@;"\' ', 'mar', 'TRUE', '#N/A', '\\u0041', '＝')
const cell = fc.oneof(name, tempting.filter(Boolean))
const quoted = (content) => `"${content.replaceAll('"', '""')}"`

test('a cell gives its text back, and holds nothing that a spreadsheet or a terminal would act on', () => {
  const property = fc.property(fc.oneof(text, tempting), (given) => {
    const written = textCell(given)
    const content = written.startsWith('"') ? written.slice(1, -1).replaceAll('""', '"') : written
    return textIn(content) === given && !/(^|;)[\s"]*[=+@-]|\p{Cc}/u.test(content)
  })
  holds(property)
})

test('a worksheet names the same keys, steps and attempts when it comes back', async () => {
  const listed = fc.record({
    tenant: cell,
    key: cell,
    stepInDoubt: cell,
    attemptId: fc.uuid(),
    labels: fc.dictionary(cell, text, { maxKeys: 1 }),
  })
  const property = fc.asyncProperty(
    fc.uniqueArray(listed, { selector: ({ key }) => key, maxLength: 3 }),
    async (keys) => {
      const [header, ...lines] = worksheetOf(keys.map((key) => ({ ...key, steps: [] })))
      const firstTwoCells = /^(("([^"]|"")*"|[^,]*),){2}/
      const filledIn = lines.map((line) => line.replace(firstTwoCells, '$&not-executed'))
      const verdict = { outcome: 'not-executed' }
      deepStrictEqual(
        (await readVerdicts(saved(header + filledIn.join('')), undefined)).rows.map(({ item }) => item),
        keys.map(({ tenant, key, stepInDoubt: step, attemptId }) => ({ tenant, key, verdict, step, attemptId })),
      )
    },
  )
  await holds(property, { oneIn: 25 })
})

test('verdicts are the same under any delimiter, line ending and encoding that a spreadsheet saves', async () => {
  const key = pieces(...'añ💸,;|"\t 1').map((middle) => `k${middle}k`)
  const rows = fc.uniqueArray(fc.tuple(key, text), { selector: ([key]) => key, maxLength: 3 })
  const saving = fc.record({
    delimiter: fc.constantFrom(',', ';', '\t', '|'),
    newline: fc.constantFrom('\n', '\r\n', '\r'),
    start: fc.constantFrom('', 'Verdicts\n\n'),
    encode: fc.constantFrom(
      (content) => content,
      (content) => `\ufeff${content}`,
      (content) => Buffer.from(`\ufeff${content}`, 'utf16le'),
      (content) => Buffer.from(`\ufeff${content}`, 'utf16le').swap16(),
    ),
  })
  const property = fc.asyncProperty(rows, saving, async (given, { delimiter, newline, start, encode }) => {
    const bodyOf = (note) => JSON.stringify({ note: note.replaceAll('\ufffd', '') }, null, 1)
    const table = [
      ['Key', 'Outcome', 'Status', 'Body'],
      ...given.map(([key, note]) => [key, 'Executed', '201', bodyOf(note)]),
    ]
    const content = start + table.map((cells) => `${cells.map(quoted).join(delimiter)}\n`).join('')
    const read = (await readVerdicts(saved(encode(content.replaceAll('\n', newline))), 'shop')).rows
    deepStrictEqual(
      read.map(({ item }) => [item.key, item.verdict.response.body]),
      given.map(([key, note]) => [key, bodyOf(note)]),
    )
  })
  await holds(property, { oneIn: 25 })
})

test('any other file gives keys that can be stored, or an error that names the file and the line', async () => {
  const header = fc.constantFrom(
    '',
    'tenant,key,outcome,status,body\n',
    'key;tenant;outcome;key\n',
    'sep=,\ntenant,key,outcome\n',
  )
  const rest = pieces(
    ...',,;"\'\n\r\0 ',
    't,k,',
    'executed',
    'not-executed',
    '201',
    '{',
    '1E+21',
    '\\ud800',
    '\\u0000',
    '="',
    '#REF!',
  )
  const read = fc.constantFrom(readVerdicts, readForgottenKeys)
  const property = fc.asyncProperty(header, rest, read, async (first, others, readKeys) => {
    const value = await readKeys(saved(first + others), undefined).catch((error) => {
      if (!/^\S*keys\.csv, line \d+: /.test(error.message) || NOT_OURS.test(error.message)) throw error
    })
    return (value?.rows ?? []).every(({ item }) => isStorableName(item.tenant) && isStorableName(item.key))
  })
  await holds(property, { oneIn: 25 })
})
