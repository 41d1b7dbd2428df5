/** A provider's statement, and the flags that say how to read it: `--paid`, `--against` and `--body`. */
import { deepStrictEqual } from 'node:assert'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { expect, test, vi } from 'vitest'
import { scratchFolder } from '../../harness/processes.js'
import { createParts } from '../../src/engine/parts.js'
import { BodyTemplate } from '../../src/ops/commands/statement-body.js'
import { readStatement, selectionIn } from '../../src/ops/commands/statement-file.js'
import { AGAINST_IDS, AGAINST_KEY, againstLabel } from '../../src/ops/statement/findings.js'
import { Statement } from '../../src/ops/statement/statement.js'
import { damaged, holds, jsonOf, NOT_OURS, outcomeOf, pieces, text } from '../support/fuzz.js'
import { silent } from '../support/http.js'
import { onceWith } from '../support/once.js'

const file = join(scratchFolder(), 'statement.csv')
vi.spyOn(console, 'error').mockImplementation(() => {})

async function read(content, paid = 'Kind=Sale,Débit') {
  writeFileSync(file, content)
  const statement = new Statement(AGAINST_IDS)
  const others = await readStatement(file, { match: 'Id', paid: [selectionIn(paid)], kept: ['Memo'] }, statement)
  return { others, paid: [...statement.paidLines()].map(({ line, match, note }) => [line, match, JSON.parse(note)[0]]) }
}

const KINDS = { Sale: true, ' SALE ': true, 'débit.': true, Refund: false, Sales: false, 'No sale': false, '': false }
const rows = fc.array(
  fc.record({
    Id: pieces(...'a0-_,; "ñ💸').map((middle) => `ch${middle}z`),
    Kind: fc.constantFrom(...Object.keys(KINDS)),
    Memo: text.map((memo) => `m${memo.replaceAll('\r', '')}`),
  }),
  { maxLength: 4 },
)
const layout = fc.record({
  columns: fc.shuffledSubarray(['Id', 'Kind', 'Memo'], { minLength: 3 }),
  delimiter: fc.constantFrom(',', ';', '\t', '|'),
  ending: fc.constantFrom('\n', '\r\n', '\r'),
  titles: fc.nat(2),
  quotesAll: fc.boolean(),
})

function csvOf(rows, { columns, delimiter, ending, titles, quotesAll }) {
  const cell = (value) => (quotesAll || /[",;\t|\n]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value)
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))]
  return `March${ending}`.repeat(titles) + lines.map((cells) => cells.map(cell).join(delimiter) + ending).join('')
}

test('a statement gives just its paid lines, with their numbers, however it is laid out and encoded', async () => {
  const encoding = fc.constantFrom('utf8', 'utf16le')
  const property = fc.asyncProperty(rows, layout, encoding, async (rows, layout, encoding) => {
    let line = layout.titles + 2
    const paid = []
    for (const { Id, Kind, Memo } of rows) {
      if (KINDS[Kind]) paid.push([line, Id, Memo.trim()])
      line += Memo.split('\n').length
    }
    const content = Buffer.from(`\ufeff${csvOf(rows, layout)}`, encoding)
    deepStrictEqual(await read(content), { others: rows.length - paid.length, paid })
  })
  await holds(property, { oneIn: 10 })
})

test('a damaged statement is read, or refused with its file and line', async () => {
  const property = fc.asyncProperty(damaged(fc.tuple(rows, layout).map((parts) => csvOf(...parts))), (content) =>
    read(content).then(
      ({ paid }) => paid.every(([line], at) => line > (paid[at - 1]?.[0] ?? 1)),
      ({ message }) => message.includes(`${file}, line `) && !NOT_OURS.test(message),
    ),
  )
  await holds(property, { oneIn: 10 })
})

test('--paid selects the line that has its value, and no other, or is refused by its name', async () => {
  const value = text.map((one) => one.replace(/[,\r\n\ufffd]/g, ''))
  const property = fc.asyncProperty(value, async (value) => {
    const flag = `Kind=${value}`
    if (outcomeOf(() => selectionIn(flag), /^--paid is /).refusal) return /^\s*('|="")?\s*$/.test(value)
    const rows = [value, `${value}x`].map((Kind, at) => ({ Id: `ch${at}`, Kind, Memo: '' }))
    const content = csvOf(rows, { columns: ['Id', 'Kind', 'Memo'], delimiter: ',', ending: '\n', titles: 0 })
    deepStrictEqual(await read(content, flag), { others: 1, paid: [[2, 'ch0', '']] })
  })
  await holds(property, { oneIn: 10 })
})

test('--against names the key that a search of every key finds, and two lines for one key are paid twice', async () => {
  const { once, store } = onceWith()
  const parts = createParts({ store, logger: silent })
  const word = fc.array(fc.constantFrom(...'aAİiΣςß-'), { minLength: 1, maxLength: 2 }).map((one) => one.join(''))
  const stored = fc.uniqueArray(fc.tuple(word, word), { selector: ([key]) => key, maxLength: 4 })
  let count = 0
  const property = fc.asyncProperty(stored, fc.array(word), fc.boolean(), async (keys, lines, isByLabel) => {
    // Each case has a prefix of its own, so that the earlier ones' keys are only bystanders.
    const tenant = `${count++}:`
    for (const [key, order] of keys) await once(key, 1, () => 1, { tenant, labels: { order: tenant + order } })
    const statement = new Statement(isByLabel ? againstLabel('order') : AGAINST_KEY)
    for (const [at, line] of lines.entries()) statement.add(at, isByLabel ? tenant + line : line, '')
    await statement.compare(parts, { tenant, onDamage: expect.unreachable, onProgress() {} })

    const named = lines.map((line) => {
      const same = keys.filter(([key, order]) => (isByLabel ? order : key) === line)
      const alike = keys.filter(([, order]) => isByLabel && order.toLowerCase() === line.toLowerCase())
      return (same.length > 0 ? same : alike).map(([key]) => key)
    })
    const expected = named.map(([key, other]) => {
      if (key === undefined || other !== undefined) return [key === undefined ? 'not-ours' : 'ambiguous', undefined]
      return [named.filter((one) => one.length === 1 && one[0] === key).length > 1 ? 'paid-twice' : 'agrees', key]
    })
    const found = [...statement.paidLines()].map(({ result, effect }) => [result, effect?.key])
    deepStrictEqual(found, expected)
  })
  await holds(property, { oneIn: 4 })
})

const cell = fc.oneof(text, fc.constantFrom('{{a}}', '$&', '","b":"', '007')).filter((one) => !/\ufffd|^['=]/.test(one))

test('--body puts a cell into the strings of its JSON, and changes nothing else', () => {
  const value = jsonOf(['a', 'b'], fc.constantFrom('{{a}}', '<{{ a }}>', '{{a}}{{a}}', '"\\', '{', '}}', 1, null))
  const property = fc.property(value, fc.constantFrom('', ' '), cell, (member, gap, cell) => {
    const source = JSON.stringify({ member }, null, gap)
    const filled = (_name, one) => (typeof one === 'string' ? one.replace(/\{\{ ?a ?\}\}/g, () => cell) : one)
    deepStrictEqual(JSON.parse(new BodyTemplate(source).fill([cell])), JSON.parse(source, filled))
  })
  holds(property)
})

test('any other --body is refused by its name, or is JSON for every cell or for none', () => {
  const source = damaged(
    fc.constantFrom('{"id":"{{a}}","n":{{b}}}', '[{{a}}]', '"\\u00f1{{a}}"', 'paid {{a}}', '{{a}}'),
    pieces(...'{}"\\u0a,'),
  )
  const property = fc.property(source, cell, (source, cell) => {
    const { value: template } = outcomeOf(() => new BodyTemplate(source), /^--body /)
    if (template?.isJson) JSON.parse(template.fill(template.columns.map(() => cell)))
  })
  holds(property)
})
