/** A request's target, as routes, records, the report and redirects read it. */
import fc from 'fast-check'
import { test } from 'vitest'
import { relocated } from '../../src/gateway/reply.js'
import { matcherFor, originForm, readingsOf } from '../../src/gateway/router.js'
import { methodAndPath } from '../../src/http/parse.js'
import { reportedRoute } from '../../src/http/report/reporter.js'
import { holds, pieces, text } from '../support/fuzz.js'

test('no spelling that a URL parser reads as a guarded path gets past its route', () => {
  const matches = matcherFor('/v1/:id/pay')
  const slash = fc.constantFrom('/', '/./', '/x/../', '/%2e/', '/x/%2E%2e/', '\\', '//../')
  const last = fc.constantFrom('pay', 'PAY', '%70ay', 'pay/', 'pay?a=/b', 'pay#c', 'pay/x/..')
  const start = fc.constantFrom('', 'http://api.test')
  const property = fc.property(start, slash, slash, last, (origin, one, two, end) => {
    const target = `${origin}/v1${one}42${two}${end}`
    const { pathname } = new URL(target, 'http://api.test')
    fc.pre(/^\/v1\/42\/pay\/?$/i.test(decodeURIComponent(pathname)))
    return readingsOf(originForm(target)).some((reading) => matches(reading, true))
  })
  holds(property, { oneIn: 4 })
})

test('what is recorded and reported of any target is short, printable, and has no query', () => {
  const property = fc.property(text, fc.nat(30), (part, times) => {
    const url = `/${part.repeat(times)}\ud800?token=secret`
    const [recorded, reported] = [methodAndPath('POST', url), reportedRoute('POST *', url)]
    const isSafe = (name) => /^POST [!-~]{1,300}…?$/.test(name) && !name.includes('secret')
    return isSafe(recorded) && isSafe(reported)
  })
  holds(property, { oneIn: 2 })
})

test('a redirect never comes to name another host, and a second rewriting changes nothing', () => {
  const upstream = { url: new URL('http://upstream.test:3000'), prefix: '/api' }
  const req = { headers: { host: 'gateway.test' } }
  const start = fc.constantFrom(
    '',
    '/api',
    'http://upstream.test:3000',
    '//upstream.test:3000/api',
    'https://gateway.test/api',
  )
  const hostOf = (location) => URL.parse(location, 'http://gateway.test/pay')?.host
  const property = fc.property(start, pieces(...'//\\.?#@:\t', '/api', 'other.test'), (origin, rest) => {
    const once = relocated({ location: origin + rest }, req, upstream)
    const isSameHost = [hostOf(origin + rest), 'gateway.test'].includes(hostOf(once.location))
    return isSameHost && relocated(once, req, upstream).location === once.location
  })
  holds(property)
})
