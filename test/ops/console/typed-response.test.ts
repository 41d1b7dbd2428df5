import { writeFileSync } from 'node:fs'
import { gzipSync } from 'node:zlib'
import { expect, test } from 'vitest'
import { toResponse } from '../../../src/http/response.js'
import { typedResponse } from '../../../src/ops/console/settle.js'
import { post, startGateway, startUpstream, unavez } from '../../support/http.js'

const JSON_TYPE = { 'Content-Type': 'application/json' }
const utf16 = (text) => Buffer.from(text, 'utf16le')
const stored = (status, headers, body) =>
  Buffer.from(toResponse(typedResponse(status, headers, Buffer.from(body))).body)

test.each([
  [201, JSON_TYPE, '\ufeff{"id":1}', '{"id":1}'],
  [402, { 'content-type': 'application/problem+json; charset=UTF-8' }, '\ufeff{}', '{}'],
  [200, { 'content-type': 'text/plain' }, '\ufeffpaid', 'paid'],
  [200, { 'content-type': 'text/plain; charset=utf-16le' }, utf16('paid'), utf16('paid')],
  [200, { 'content-type': 'application/pdf' }, Buffer.from([0xff, 0]), Buffer.from([0xff, 0])],
  [200, { ...JSON_TYPE, 'content-encoding': 'gzip' }, gzipSync('{}'), gzipSync('{}')],
  [204, {}, '\r\n', ''],
  [303, { location: '/paid', 'content-length': '0' }, '', ''],
])('status %i with %j is stored as it was meant', (status, headers, body, expected) => {
  expect(stored(status, headers, body)).toEqual(Buffer.from(expected))
})

test.each([
  [201, JSON_TYPE, utf16('\ufeff{"id":1}'), /not UTF-8/],
  [201, JSON_TYPE, utf16('{"id":1}'), /not UTF-8/],
  [201, JSON_TYPE, Buffer.from('{"name":"Peña"}', 'latin1'), /not UTF-8/],
  [201, { 'content-type': 'text/plain' }, utf16('\ufeffpaid'), /not UTF-8/],
  [201, JSON_TYPE, '{"id":', /not valid JSON/],
  [201, JSON_TYPE, 'HTTP/1.1 201 Created\r\n\r\n{}', /not valid JSON/],
  [201, JSON_TYPE, '', /blank/],
  [201, {}, '\ufeff \n', /blank/],
  [204, {}, '{}', /has no body/],
  [201, { ...JSON_TYPE, 'content-encoding': 'gzip' }, '{}', /not compressed/],
])('status %i with %j and a doubtful body is refused', (status, headers, body, cause) => {
  expect(() => stored(status, headers, body)).toThrow(cause)
})

test('the command and the admin API refuse a doubtful body, and leave the key unknown', async () => {
  const token = 'a-token-for-this-test'
  const upstream = await startUpstream((_req, res) => res.writeHead(500).end())
  const gateway = await startGateway(upstream.url, ['--admin-port', '0'], { UNAVEZ_ADMIN_TOKEN: token })
  await post(gateway.url, 'k')
  const byApi = (response) =>
    post(
      `${gateway.admin}/api/resolve`,
      undefined,
      JSON.stringify({ tenant: 'shop', key: 'k', by: 'ana', reason: 'r', outcome: 'executed', response }),
      { authorization: `Bearer ${token}` },
    )
  const byCommand = (body) => {
    const file = `${gateway.folder}/body.json`
    writeFileSync(file, body)
    const flags = `keys resolve k --tenant shop --reason r --executed --status 201 --store ${gateway.store}`.split(' ')
    return unavez([...flags, '--body-file', file, '--header', 'Content-Type: application/json'])
  }

  expect((await byApi({ status: 201, body: ' ' })).json.message).toMatch(/blank/)
  expect((await byApi({ status: 201, headers: JSON_TYPE, body: '{' })).json.message).toMatch(/not valid JSON/)
  expect((await byCommand(utf16('\ufeff{"id":1}'))).stderr).toMatch(/not UTF-8/)
  await byCommand('\ufeff{"id":1}')
  expect(await post(gateway.url, 'k')).toMatchObject({ status: 201, text: '{"id":1}' })
})
