import { brotliCompressSync, deflateSync, gzipSync } from 'node:zlib'
import { expect, test } from 'vitest'
import { bodyText } from '../../../src/ops/console/body-text.js'

const latin1 = Buffer.from('Peña', 'latin1')

test.each([
  [{ 'content-encoding': 'gzip' }, gzipSync('Peña'), 'Peña'],
  [{ 'content-encoding': 'deflate, BR' }, brotliCompressSync(deflateSync('Peña')), 'Peña'],
  [{ 'content-type': 'text/xml; charset="ISO-8859-1"' }, latin1, 'Peña'],
  [{ 'content-type': 'application/json' }, latin1, 'Peña'],
  [{ 'content-type': 'text/plain; charset=utf-16le' }, Buffer.from('Peña', 'utf16le'), 'Peña'],
  [{ 'content-type': 'text/plain; charset=no-such' }, Buffer.from('Peña'), 'Peña'],
  [{ 'content-encoding': 'gzip' }, gzipSync('Peña').subarray(0, 12), undefined],
  [{ 'content-type': 'image/png' }, Buffer.from('89504e470d0a1a0a0000', 'hex'), undefined],
])('a body with %j is read as a person would', async (headers, body, text) => {
  expect(await bodyText({ status: 200, headers, body })).toBe(text)
})
