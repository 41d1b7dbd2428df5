/** The failures that GraphQL and tRPC report inside a success. */
import { createRequire } from 'node:module'
import fc from 'fast-check'
import { test } from 'vitest'
import { mayEncloseFailure, outcomeOfEnclosed } from '../../src/http/run/enclosed-failures.js'
import { profiles } from '../../src/index.js'
import { damaged, holds, jsonOf } from '../support/fuzz.js'

const { buildSchema, graphqlSync } = createRequire(import.meta.url)('graphql')

async function outcomeOf(status, text, url = '/api', headers = {}) {
  const response = { status, headers, body: Buffer.from(text) }
  return mayEncloseFailure(response, profiles.ietf) ? outcomeOfEnclosed(response, url, profiles.ietf, 1e6) : undefined
}

test('of real GraphQL results, a throw holds the key, and it is freed only if no resolver ran', () => {
  const schema = buildSchema('type Query { ok: ID } type Mutation { pay: ID, fail: ID, mustFail: ID! }')
  const document = fc.array(fc.constantFrom('pay', 'pay', 'fail', 'mustFail', 'absent', '{'), { maxLength: 3 })
  const batch = fc.array(document, { minLength: 1, maxLength: 2 })
  const property = fc.asyncProperty(batch, fc.constantFrom('/api', '/graphql'), async (documents, url) => {
    const ran = []
    const fail = () => ran.push('fail') && new Error('No answer')
    const rootValue = { pay: () => ran.push('pay'), fail, mustFail: fail }
    const results = documents.map((fields) => graphqlSync({ schema, rootValue, source: `mutation { ${fields} }` }))
    const outcome = await outcomeOf(200, JSON.stringify(results.length > 1 ? results : results[0]), url)
    return outcome === (ran.includes('fail') ? 'unknown' : ran.length > 0 ? undefined : 'not-executed')
  })
  return holds(property, { oneIn: 10 })
})

const NAMES = ['data', 'errors', 'error', 'path', 'locations', 'code', 'message', 'httpStatus', 'toString']
const anything = jsonOf(NAMES, fc.constantFrom(null, 'text', -32_603, 500, 400))

test('a tRPC batch is held if any call failed with a 5xx, however its error is nested', () => {
  const call = fc.tuple(fc.constantFrom(200, 400, 429, 500, 503), fc.boolean())
  const property = fc.asyncProperty(fc.array(call, { maxLength: 4 }), fc.boolean(), async (calls, isStreamed) => {
    const results = calls.map(([httpStatus, isTransformed]) => {
      const error = { message: 'failed', code: -32_603, data: { httpStatus } }
      return httpStatus === 200 ? { result: { data: 'error' } } : { error: isTransformed ? { json: error } : error }
    })
    const lines = results.map((result, at) => JSON.stringify([at, 0, [[result]]])).join('\n')
    const outcome = await (isStreamed
      ? outcomeOf(200, lines, '/trpc', { vary: 'trpc-accept' })
      : outcomeOf(207, JSON.stringify(results)))
    return outcome === (calls.some(([status]) => status >= 500) ? 'unknown' : undefined)
  })
  return holds(property, { oneIn: 2 })
})

test('any other body has an outcome or none, and only a success with errors and no data frees its key', () => {
  const error = fc.record({
    message: fc.constant(''),
    code: fc.constant(-32_000),
    data: fc.record({ httpStatus: anything }),
  })
  const body = fc.oneof(anything, fc.record({ error }), fc.record({ errors: fc.array(anything, { maxLength: 2 }) }))
  const json = body.map((value) => JSON.stringify(value))
  const status = fc.constantFrom(200, 207, 400)
  const property = fc.asyncProperty(status, fc.oneof(json, damaged(json)), async (status, text) => {
    const outcome = await outcomeOf(status, text, '/graphql')
    if (outcome !== 'not-executed') return outcome === undefined || outcome === 'unknown'
    return status === 200 && [JSON.parse(text)].flat().every((result) => result.errors && !('data' in result))
  })
  return holds(property, { oneIn: 4 })
})
