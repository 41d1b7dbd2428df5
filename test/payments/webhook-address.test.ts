import { expect, onTestFinished, test } from 'vitest'
import { AddressRule, isOnLoopback, kindOfAddress } from '../../apps/payments/webhooks/address.js'
import { Sender } from '../../apps/payments/webhooks/sender.js'
import { startUpstream } from '../support/http.js'

// Addresses here are only text. The one thing that is ever connected to is a server of the test's own.
const KINDS = {
  public: ['8.8.8.8', '172.32.0.1', '2606:4700::1111', '::ffff:8.8.8.8'],
  private: [
    '127.0.0.1',
    '127.9.9.9',
    '::1',
    '10.0.0.1',
    '172.16.0.1',
    '192.168.1.1',
    '100.64.0.1',
    'fd00::1',
    '::ffff:10.0.0.1',
  ],
  reserved: [
    '0.0.0.0',
    '::',
    '169.254.1.1',
    'fe80::1',
    'fec0::1',
    '224.0.0.1',
    '255.255.255.255',
    '::7f00:1',
    '64:ff9b::a00:1',
    '2002:a00:1::',
  ],
}
const secret = `whsec_${Buffer.alloc(32, 1).toString('base64')}`
const resolvingTo =
  (...addresses) =>
  async () =>
    addresses.map((address) => ({ address, family: 4 }))

function senderWith(options, timeoutMs = 5000) {
  const sender = new Sender(new AddressRule(options), timeoutMs)
  onTestFinished(() => sender.close())
  return (url) => sender.send({ url, secret }, 'evt_1', {})
}

test.each(Object.entries(KINDS))('these addresses are %s: %j', (kind, addresses) => {
  expect(addresses.filter((address) => kindOfAddress(address) !== kind)).toEqual([])
})

test('private addresses are for a service that only its own machine can call', () => {
  const hosts = ['127.0.0.1', 'localhost', '::1', '0.0.0.0', '::', '10.0.0.1', 'api.example']
  expect(hosts.filter((HOST) => isOnLoopback({ HOST }))).toEqual(['127.0.0.1', 'localhost', '::1'])
  expect({
    proxied: isOnLoopback({ HOST: '127.0.0.1', PUBLIC_URL: 'https://api.example' }),
    local: isOnLoopback({ HOST: '127.0.0.1', PUBLIC_URL: 'http://[::1]:8080' }),
  }).toEqual({ proxied: false, local: true })
})

test.each([
  ['http://127.0.0.1/', [], { exposed: false, local: true }],
  ['http://2130706433/', [], { exposed: false, local: true }],
  ['http://0x7f.1/', [], { exposed: false, local: true }],
  ['http://[::ffff:192.168.0.1]/', [], { exposed: false, local: true }],
  ['http://169.254.1.1/', [], { exposed: false, local: false }],
  ['https://partner.example/', ['8.8.8.8'], { exposed: true, local: true }],
  ['https://partner.example/', ['8.8.8.8', '10.0.0.1'], { exposed: false, local: true }],
])('%s, resolving to %j, is taken: %j', async (url, addresses, expected) => {
  const allows = (allowPrivate) =>
    new AddressRule({ allowPrivate, resolve: resolvingTo(...addresses) }).allows(new URL(url))
  expect({ exposed: await allows(false), local: await allows(true) }).toEqual(expected)
})

test('each connection checks the address again, as it is written and as its name then resolves', async () => {
  const partner = await startUpstream()
  const named = partner.url.replace('127.0.0.1', 'partner.example')
  const resolve = resolvingTo('127.0.0.1')
  for (const url of [partner.url, named])
    await expect(senderWith({ allowPrivate: false, resolve })(url)).rejects.toThrow('127.0.0.1 is not a public address')
  expect(partner.calls).toEqual([])
  await senderWith({ allowPrivate: true, resolve })(named)
  expect(partner.calls).toHaveLength(1)
})

test.each([302, 307])('a %i is a failure, and is not followed', async (status) => {
  const elsewhere = await startUpstream()
  const partner = await startUpstream((_req, res) => res.writeHead(status, { location: elsewhere.url }).end())
  await expect(senderWith({ allowPrivate: true })(partner.url)).rejects.toThrow(`answered ${status}`)
  expect(elsewhere.calls).toEqual([])
})

test('no answer in time is a failure, and a 200 whose body never ends is a success', async () => {
  const partner = await startUpstream((req, res) => req.url === '/endless' && res.write('ok'))
  await expect(senderWith({ allowPrivate: true }, 100)(partner.url)).rejects.toThrow(/timeout/)
  await expect(senderWith({ allowPrivate: true })(`${partner.url}/endless`)).resolves.toBeUndefined()
})
