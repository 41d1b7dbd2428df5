import { readFileSync } from 'node:fs'
import { createServer as createTlsServer } from 'node:https'
import { createServer } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, onTestFinished, test } from 'vitest'
import { makeCertificates } from '../../harness/certificates.js'
import { has } from '../../harness/programs.js'
import { isHealthCheck, listenOn, post, startGateway } from '../support/http.js'

test('an unasked 100 Continue is passed by, in any pieces, and the same text in a body stays', async () => {
  const body = 'HTTP/1.1 100 Continue\r\n\r\n'
  const interim = `${body}HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\nHTTP/1.1 100\r\nx: HTTP/1.1 200\r\n\r\n`
  const answerWith = (text) => `${interim}HTTP/1.1 200 OK\r\ncontent-length: ${text.length}\r\n\r\n${text}`
  const server = createServer({ noDelay: true }, (socket) => {
    socket.on('error', () => {})
    socket.on('data', async (data) => {
      const path = /^[A-Z]+ (\S+)/.exec(`${data}`)?.[1]
      if (path === '/pieces')
        for (const piece of answerWith(body).match(/[\s\S]{1,5}/g)) await sleep(1, socket.write(piece))
      else if (path) socket.write(answerWith(path === '/me' ? '{"id":1}' : body))
    })
  })
  onTestFinished(() => void server.close())
  const { url } = await startGateway(await listenOn(server), ['--tenant', 'whoami:/me'])
  for (const [method, path, key] of [
    ['GET', '/whole'],
    ['PUT', '/whole'],
    ['GET', '/pieces'],
    ['POST', '/whole', 'k'],
  ]) {
    expect(await post(url + path, key, method === 'GET' ? '' : 'x', {}, { method })).toMatchObject({
      status: 200,
      text: body,
    })
  }
})

test.runIf(has('openssl'))(
  'a TLS upstream is reached only with a certificate that is trusted and its own',
  async () => {
    const { ca, cert, key } = makeCertificates()
    const received = []
    const server = createTlsServer({ key: readFileSync(key), cert: readFileSync(cert) }, (req, res) => {
      if (isHealthCheck(req)) return res.end()
      received.push(`${req.method} ${req.socket.servername}`)
      if (req.resume().headers['idempotency-key'] === 'broken') return res.destroy()
      res.writeContinue()
      res.writeHead(201).end()
    })
    onTestFinished(() => void server.close().closeAllConnections())
    const byAddress = (await listenOn(server)).replace('http', 'https')
    const byName = byAddress.replace('127.0.0.1', 'localhost')
    const trusting = { NODE_EXTRA_CA_CERTS: ca }

    async function answersOf(...settings) {
      const { url } = await startGateway(...settings)
      const pay = (key) => post(url, key).then(({ code, replayed, status }) => code ?? (replayed ? 'replay' : status))
      const get = (await post(url, undefined, '', {}, { method: 'GET' })).status
      return { get, first: await pay('k'), retry: await pay('k'), second: await pay('l'), broken: await pay('broken') }
    }
    const refused = 'UPSTREAM_UNREACHABLE'
    for (const answers of await Promise.all([answersOf(byName), answersOf(byAddress, [], trusting)])) {
      expect(answers).toEqual({ get: 502, first: refused, retry: refused, second: refused, broken: refused })
    }
    expect(received).toEqual([])
    for (const answers of await Promise.all(
      [[], ['--upstream-keep-alive']].map((flags) => answersOf(byName, flags, trusting)),
    )) {
      expect(answers).toEqual({ get: 201, first: 201, retry: 'replay', second: 201, broken: 'UPSTREAM_FAILED' })
    }
    expect(received.sort()).toEqual([...Array(2).fill('GET localhost'), ...Array(6).fill('POST localhost')])
  },
)
