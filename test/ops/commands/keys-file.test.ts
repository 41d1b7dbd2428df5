import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { afterAll, expect, test } from 'vitest'
import { cleanUp, scratchFolder } from '../../../harness/processes.js'
import { readForgottenKeys, readVerdicts, worksheetOf } from '../../../src/ops/commands/keys-file.js'

const file = join(scratchFolder(), 'verdicts.csv')
afterAll(cleanUp)

async function read(content, reader = readVerdicts, tenant?) {
  writeFileSync(file, content)
  return (await reader(file, tenant)).rows.map(({ item }) => item)
}

const HEADER = 'tenant,key,outcome,status,body'
const ROWS = [
  'café,a-1,executed,201,"{""id"":1,\n""to"":""Zoë; Ana""}"',
  'café,a-2,not-executed,,',
  'shop,a-3,executed,,42',
]
const CLEAN = [HEADER, ...ROWS, ''].join('\n')
const EXPECTED = [
  {
    tenant: 'café',
    key: 'a-1',
    verdict: {
      outcome: 'executed',
      response: {
        status: 201,
        headers: { 'content-type': 'application/json; charset=utf-8' },
        body: '{"id":1,\n"to":"Zoë; Ana"}',
      },
    },
  },
  { tenant: 'café', key: 'a-2', verdict: { outcome: 'not-executed' } },
  { tenant: 'shop', key: 'a-3', verdict: { outcome: 'executed', json: '42' } },
]
const separatedBy = (delimiter) => CLEAN.replace(/,(?!\n"")/g, delimiter)
const utf16 = (text) => Buffer.from(`\ufeff${text}`, 'utf16le')

test.each(
  Object.entries({
    'as it is': CLEAN,
    'with a BOM': `\ufeff${CLEAN}`,
    'as UTF-16 with tabs': utf16(separatedBy('\t').replaceAll('\n', '\r\n')),
    'as big-endian UTF-16': utf16(CLEAN).swap16(),
    'with semicolons': separatedBy(';'),
    'with a sep= line': `sep=;\r\n${separatedBy(';')}`,
    'with CRLF': CLEAN.replaceAll('\n', '\r\n'),
    'with CR': CLEAN.replaceAll('\n', '\r'),
    'with a title, blank rows and the header again': `Outage of "Monday",,\n\n${HEADER}\n,,,,\n${ROWS.join(`\n \n${HEADER}\n`)}`,
    'with capitals and stray spaces': CLEAN.replace(HEADER, ' Tenant ,Idempotency Key, OUTCOME,Status,Body\u00a0')
      .replace(',a-1,executed,201,', ', a-1\u00a0, Executed ,201, ')
      .replace('not-executed', 'Not Executed'),
    'with decimals on the status': CLEAN.replace('201', '201.0'),
    'with a status in scientific form': CLEAN.replace('201', '2.01E+02'),
    'with a key kept as text': CLEAN.replace('a-1', "'a-1").replace('a-2', '="a-2"'),
    'with other columns, in another order': `note,body,key,status,outcome,tenant,\n5" disk,"{""id"":1,\n""to"":""Zoë; Ana""}",a-1,201,executed,café,\n,,a-2,,not-executed,café\n,42,a-3,,executed,shop`,
    'with a row twice, and one undecided': `${CLEAN}${ROWS[1]}\nshop,a-4,,,\n`,
  }),
)('a file reads the same %s', async (_how, content) => {
  expect(await read(content)).toEqual(EXPECTED)
})

test.each([
  ['shop,1.23E+15,not-executed,,', /line 6: The key 1.23E\+15 is a number that a spreadsheet has rounded/],
  ['shop,1234567890123450,not-executed,,', /line 6: The key 1234567890123450 has only zeros after/],
  ['shop,b,executed,201,#N/A', /line 6: The body is #N\/A, from a formula/],
  ['shop,b,paid,,', /line 6: The outcome is "paid"/],
  ['shop,b,executed,,', /line 6: "executed" needs the status and the body/],
  ['shop,b,executed,2O1,{}', /line 6: The status is "2O1"/],
  ['shop,b,executed,201,', /line 6: The body is blank/],
  ['shop,b,executed,201,{“id”:1}', /line 6: The body starts like JSON/],
  ['shop,b,executed,201,paid, thanks', /line 6: The row has more cells than the header/],
  ['shop,b,executed,201,"{"a":1}"', /line 6: a cell's quotes do not match/],
  ['shop,b,executed,201,"paid\nshop,c,not-executed,,', /line 6: a cell's quotes do not match/],
  ['shop,b,executed,201,"paid\nshop,c,executed,201,"paid"', /line 6: a cell's quotes do not match/],
  ['shop,b,not-executed,201,{}', /line 6: The row has a status or a body/],
  [',b,not-executed,,', /line 6: The tenant is blank/],
  ['café,a-2,executed,201,{}', /line 6: Line 4 has the same key, with another verdict/],
])('%j is refused, by its line and its cause', async (row, message) => {
  await expect(read(`${CLEAN}${row}\n`.replaceAll('\n', '\r\n'))).rejects.toThrow(message)
})

test('a file in another encoding, a workbook and a header that lacks a column are refused', async () => {
  await expect(read(Buffer.from(CLEAN, 'latin1'))).rejects.toThrow(
    /line 2: The body is not UTF-8.*"CSV UTF-8"\n.*line 4: The tenant/,
  )
  await expect(read('PK\x03\x04\x14\0')).rejects.toThrow(/this is a workbook/)
  await expect(read('\ntenant;key;result\n')).rejects.toThrow(/line 2: no column is named outcome/)
  await expect(read('tenant,key,outcome,Key\na,b,not-executed,c')).rejects.toThrow(/two columns named key/)
})

test('forgotten keys can be one column, and none may be written as an amount', async () => {
  expect(await read('Key\nk1\n1042\n', readForgottenKeys, 'shop')).toEqual([
    { tenant: 'shop', key: 'k1' },
    { tenant: 'shop', key: '1042' },
  ])
  await expect(read('tenant,key\nshop,1042.0\n', readForgottenKeys)).rejects.toThrow(/line 2: The key 1042.0/)
  await expect(read('tenant,key\nother,k\n', readForgottenKeys, 'shop')).rejects.toThrow(/line 2: The tenant is other/)
})

const worksheet = (tenant, key) => [...worksheetOf([{ tenant, key, steps: [], labels: { note: key } }])].join('')

test('a worksheet has no cell that a spreadsheet would compute or convert', () => {
  const cellFor = (key) => /\r\nshop,(.*?),,,/.exec(worksheet('shop', key))[1]
  expect(['=1+1', '007', '1234567890123456', 'MAR-26', 'true', 'a;=1', 'order-1'].map(cellFor)).toEqual([
    "'=1+1",
    "'007",
    "'1234567890123456",
    "'MAR-26",
    "'true",
    "'a\\u003b=1",
    'order-1',
  ])
})

test('any tenant and key come back from a worksheet as they were', async () => {
  const piece = fc.constantFrom(...`'"\\,;\t\r\n =+-@0E.é\u00a0\ufeff\ufffd\u202e|a`, 'u0041', '1.2E+15', '😀')
  const name = fc.array(piece, { minLength: 1, maxLength: 6 }).map((pieces) => pieces.join(''))
  await fc.assert(
    fc.asyncProperty(name, name, async (tenant, key) => {
      expect(await read(worksheet(tenant, key), readForgottenKeys)).toEqual([{ tenant, key }])
    }),
    { seed: 16, numRuns: 300 },
  )
})
