/** The cases in which the properties beside this file once failed. */
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { scratchFolder } from '../../harness/processes.js'
import { isInstalled, startStore } from '../../harness/stores.js'
import { decodeValue, encodeValue } from '../../src/engine/work/values.js'
import { fieldIn } from '../../src/fingerprint/fields.js'
import { atOnce } from '../../src/fingerprint/paced.js'
import { loadSettings } from '../../src/gateway/config.js'
import { relocated } from '../../src/gateway/reply.js'
import { outcomeOfEnclosed } from '../../src/http/run/enclosed-failures.js'
import { profiles } from '../../src/index.js'
import { encodeCursor, positionOf } from '../../src/stores/kit/listing.js'
import { identityRow, newestState } from '../../src/stores/kit/state.js'
import { settingsOf } from '../../src/stores/redis/settings.js'
import { opened } from '../support/stores.js'

const NOT_A_CURSOR = /not the cursor of an earlier page/

test('an undefined item of a stored array is still an item', () => {
  expect(decodeValue(encodeValue([undefined, 1])).map(String)).toStrictEqual(['undefined', '1'])
})

test.each(['*', '|', '!!'])('a token that starts with %s in the config file is not repeated in the error', (start) => {
  const file = join(scratchFolder(), 'unavez.yaml')
  writeFileSync(file, `adminToken: ${start}a-secret-of-enough-length!a\n`)
  expect(() => loadSettings({}, {}, file)).toThrow(/^The config file \S+ (?!.*secret)/)
})

test.each(['tenantModes', 'operators'])('a table in place of a value of %s is refused by name', (setting) => {
  expect(() => loadSettings({ [setting]: { a: { toString: null } } }, {})).toThrow(/^--(tenant-mode|operators) is /m)
})

test('a Redis URL whose replicas is a space does not turn the wait off', () => {
  expect(() => settingsOf('redis://db.test?replicas=%20', {})).toThrow(/^replicas is /)
})

test('a tab does not make a redirect name another host', () => {
  const upstream = { url: new URL('http://upstream.test'), prefix: '/api' }
  const { location } = relocated({ location: '/api/\t/other.test' }, { headers: {} }, upstream)
  expect(new URL(location, 'http://gateway.test').host).toBe('gateway.test')
})

test("an array's length is not a key", () => {
  expect(atOnce(fieldIn({ parsed: { order: [] } }, 'application/json', '/order/length'))).toBeUndefined()
})

test('a tRPC error whose status is no number holds its key', async () => {
  const error = { message: '', code: -32_000, data: { httpStatus: { toString: null } } }
  const response = { status: 207, headers: {}, body: Buffer.from(JSON.stringify([{ error }])) }
  expect(await outcomeOfEnclosed(response, '/trpc', profiles.ietf, 1000)).toBe('unknown')
})

test.each(['{"id":', '{}', 'null'])('a store whose state is %s is reported as damaged', (body) => {
  expect(() => newestState([{ row: { ...identityRow(), body: Buffer.from(body) } }])).toThrow(/is damaged/)
})

test.each([
  [1e30, 'k', 't'],
  [1, 'k', '\0'],
])('a cursor of %j, %j and %j does not reach the database', (...parts) => {
  expect(() => positionOf(encodeCursor(parts))).toThrow(NOT_A_CURSOR)
})

test.skipIf(!isInstalled('redis'))('a cursor that SCAN would not take does not reach Redis', async () => {
  const store = await opened((await startStore('redis')).url)
  await expect(store.list({ after: encodeCursor([0, 'a', '', '']), limit: 1 })).rejects.toThrow(NOT_A_CURSOR)
})
