import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { afterAll, expect, test, vi } from 'vitest'
import { cleanUp, scratchFolder } from '../../../harness/processes.js'
import { BodyTemplate } from '../../../src/ops/commands/statement-body.js'
import { readStatement, refuseRewrittenIds, selectionIn } from '../../../src/ops/commands/statement-file.js'
import { AGAINST_IDS } from '../../../src/ops/statement/findings.js'
import { Statement } from '../../../src/ops/statement/statement.js'
import { text } from '../../support/fuzz.js'

const file = join(scratchFolder(), 'statement.csv')
const logged = vi.spyOn(console, 'error').mockImplementation(() => {})
afterAll(cleanUp)

async function paidLines(content, match = 'meta[order]', paid = 'Kind=Sale,Débit') {
  writeFileSync(file, content)
  const statement = new Statement(AGAINST_IDS)
  await readStatement(file, { match, paid: [selectionIn(paid)], kept: [] }, statement)
  refuseRewrittenIds(file, match, statement)
  return [...statement.paidLines()]
}
const read = async (...args) => (await paidLines(...args)).map(({ match }) => match)

const HEADER = 'Memo,Kind,meta[order],Gross'
const ROWS = ['"a, b",Sale,0071,5.00', 'c,Refund,0071,-5.00', 'd,Débit,8816178952380553,7', 'e,Sale,4410.10,1']
const CLEAN = [HEADER, ...ROWS, ''].join('\n')

test.each(
  Object.entries({
    'as it is': CLEAN,
    'under titles': `${'"Report","1 March"\n'.repeat(30)}${CLEAN}`,
    'over totals of other widths': `${CLEAN}Total,8\nTotal,USD,13,5,8,3\n`,
    'with its header again': [HEADER, ROWS[0], HEADER, ...ROWS.slice(1)].join('\n'),
    'with a second header in another order': `${HEADER}\n${ROWS[0]}\nMETA[ORDER],KIND\n8816178952380553,Débit\n4410.10,Sale`,
    'with semicolons and capitals': CLEAN.toUpperCase().replace(/,(?! )/g, ';'),
    'with a separator after each row': [HEADER, ...ROWS.map((row) => `${row},`)].join('\r\n'),
    'with a full stop after a value': CLEAN.replace('Sale', 'Sale.'),
    'with decomposed accents': CLEAN.normalize('NFD'),
    'with ids kept as text': CLEAN.replace('0071', '="0071"').replace('8816', "'8816"),
  }),
)('a statement reads the same %s', async (_how, content) => {
  expect(await read(content)).toEqual(['0071', '8816178952380553', '4410.10'])
})

test('a header in any script is told from its neighbours', async () => {
  expect(await read('状態,注文,#\n済,a,1\n', '注文', '状態=済')).toEqual(['a'])
})

test('lines keep their numbers, wherever a piece of a large file ends', async () => {
  // A piece has an even length and a row an odd one, so some piece ends inside a line ending.
  const rows = Array.from({ length: 40_000 }, () => 'é,Sale,ab,1')
  const lines = await paidLines([HEADER, '"two\r\nlines",Fee,,1', ...rows].join('\r\n'))
  expect(lines.map(({ line }) => line)).toEqual(rows.map((_, at) => at + 4))
})

test.each([
  ['f, g,Sale,x,1', /line 6: The row has more cells than the header/],
  ['f, g,Sale,x,', /line 6: The row has more cells than the header/],
  ['f,Sale,8.81618E+15,1', /line 6: The meta\[order\] 8.81618E\+15 is a number that a spreadsheet has rounded/],
  ['f,#REF!,x,1', /line 6: The Kind is #REF!/],
  ['"f,Fee,,1\ng,Sale,x,1\n"h",Fee,,1', /line 6: a cell's quotes do not match/],
])('%j may hide a payment, and is refused', async (row, message) => {
  await expect(read(`${CLEAN}${row}\n`)).rejects.toThrow(message)
})

test('ids that a spreadsheet has rewritten are refused, and one that only looks so is not', async () => {
  const withIds = (...ids) => read([HEADER, ...ids.map((id) => `m,Sale,${id},1`)].join('\n'))
  await expect(withIds('8816178952380550', '8816178952380560')).rejects.toThrow(/line 2: .* only zeros after/)
  await expect(withIds('a', '1.0', '2.0', '3.0')).rejects.toThrow(/line 3: .* written as an amount/)
  await expect(withIds('8.816.178', '8 816 179')).rejects.toThrow(/line 2: .* written as an amount/)
  expect(await withIds('8816178952380550', '8816178952380561', '4410.00', 'a')).toHaveLength(4)
})

test('a --paid that selects nothing says what the column holds', async () => {
  expect(await read(CLEAN, 'Memo', 'Kind=Sold')).toEqual([])
  expect(logged).toHaveBeenCalledWith(expect.stringMatching(/selects no line.*"Sale", "Refund", "Débit"/))
  expect(() => selectionIn('Kind=')).toThrow(/--paid is "Kind="/)
})

test('a cell stays text in a body, whatever it holds', () => {
  const template = new BodyTemplate('{"in":"<{{a}}>","bare":{{b}}}')
  const cell = fc.oneof(text, fc.constantFrom('{{b}}', '$&', 'null', '007')).filter((one) => !/\ufffd|^'/.test(one))
  fc.assert(
    fc.property(cell, cell, (a, b) => {
      expect(JSON.parse(template.fill([a, b]))).toEqual({ in: `<${a}>`, bare: b })
    }),
    { seed: 5 },
  )
  for (const body of ['{"id":"{{a}}"', '{"id":"\\{{a}}"}'])
    expect(() => new BodyTemplate(body)).toThrow(/not valid JSON/)
})
