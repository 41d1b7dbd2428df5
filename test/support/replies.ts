import { gzipSync } from 'node:zlib'

const binary = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte))
const zipped = gzipSync('zipped')

/** Each way to answer, with the bytes that the caller must get, first and on a replay. */
export const REPLIES = [
  ['text', { status: 200, body: 'plain ñ' }, Buffer.from('plain ñ')],
  ['a stream', { chunks: [Buffer.from('one '), Buffer.from('two')] }, Buffer.from('one two')],
  ['binary', { headers: { 'content-type': 'application/pdf' }, body: binary }, binary],
  ['gzip', { headers: { 'content-encoding': 'gzip' }, body: zipped }, zipped],
  ['204', { status: 204 }, Buffer.alloc(0)],
  [
    'Location and a cookie',
    { headers: { location: '/pay/1', 'set-cookie': 'session=1' }, json: { id: 1 } },
    Buffer.from('{"id":1}'),
  ],
]
