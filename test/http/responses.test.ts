import { STATUS_CODES, validateHeaderName, validateHeaderValue } from 'node:http'
import { expect, test } from 'vitest'
import { toResponse } from '../../src/http/response.js'
import { profiles } from '../../src/index.js'
import { guarded } from '../support/guarded.js'

const throws = (call) => {
  try {
    call()
    return false
  } catch {
    return true
  }
}

test('a response that is given by hand may have just the headers that Node can send', () => {
  const texts = ['', ...Array.from({ length: 300 }, (_, code) => `a${String.fromCharCode(code)}`)]
  const refused = (headersOf) =>
    texts.filter((text) => throws(() => toResponse({ status: 200, headers: headersOf(text) })))
  expect(refused((name) => ({ [name]: 'a' }))).toEqual(texts.filter((name) => throws(() => validateHeaderName(name))))
  expect(refused((a) => ({ a }))).toEqual(texts.filter((value) => throws(() => validateHeaderValue('a', value))))
})

test.each([400, 402, 409, 423, 429, 503])("a problem with the status %i has that status's title", async (status) => {
  const { send } = guarded({ profile: { ...profiles.ietf, refusals: { IDEMPOTENCY_KEY_INVALID: { status } } } })
  expect((await send('a, b')).json).toMatchObject({ status, title: STATUS_CODES[status] })
})
