<?php
// A small Symfony Messenger application, on Debian's packages.
//
//   check                      exit 0 if all that it needs is installed
//   produce DSN [json|php]     send each line of standard input: {"id", "note", "delay"}
//   consume DSN COUNT          print each message and its stamps as a line of JSON
//   bench DSN COUNT            consume with a handler that does nothing; see $BENCH_RESULT

namespace App\Message;

use Symfony\Component\EventDispatcher\EventDispatcher;
use Symfony\Component\Messenger as M;
use Symfony\Component\Serializer as S;

final class OrderPlaced
{
    public function __construct(public int $orderId, public string $note)
    {
    }
}

function load(): void
{
    foreach (['redis', 'amqp'] as $extension) {
        extension_loaded($extension) || fail("PHP's extension $extension is missing");
    }
    $components = ['Messenger', 'Messenger/Bridge/Redis', 'Messenger/Bridge/Amqp', 'Serializer',
        'PropertyAccess', 'PropertyInfo', 'EventDispatcher'];
    foreach ($components as $name) {
        $file = stream_resolve_include_path("Symfony/Component/$name/autoload.php");
        require_once $file ?: fail("Symfony's $name is missing");
    }
}

function fail(string $reason): never
{
    fwrite(STDERR, "$reason\n");
    exit(1);
}

function transport(string $dsn, string $format = 'json', array $options = []): M\Transport\TransportInterface
{
    $factory = new M\Transport\TransportFactory([
        new M\Bridge\Redis\Transport\RedisTransportFactory(),
        new M\Bridge\Amqp\Transport\AmqpTransportFactory(),
    ]);
    if (str_starts_with($dsn, 'redis')) {
        $options += ['delete_after_ack' => true]; // the default since Symfony 6
    }
    $serializer = match ($format) {
        'json' => new M\Transport\Serialization\Serializer(new S\Serializer(
            [new S\Normalizer\ArrayDenormalizer(), new S\Normalizer\ObjectNormalizer()],
            [new S\Encoder\JsonEncoder()],
        )),
        'php' => new M\Transport\Serialization\PhpSerializer(),
    };

    return $factory->createTransport($dsn, $options, $serializer);
}

function produce(string $dsn, string $format = 'json'): void
{
    $transport = transport($dsn, $format);
    while (false !== $line = fgets(STDIN)) {
        $order = json_decode($line, flags: JSON_THROW_ON_ERROR);
        $stamps = [new M\Stamp\BusNameStamp('messenger.bus.default')];
        if ($order->delay) {
            $stamps[] = new M\Stamp\DelayStamp($order->delay);
        }
        $transport->send(new M\Envelope(new OrderPlaced($order->id, $order->note), $stamps));
    }
}

function work(M\Transport\TransportInterface $transport, callable $handler, int $count, EventDispatcher $events): void
{
    $handlers = new M\Handler\HandlersLocator([OrderPlaced::class => [$handler]]);
    $bus = new M\MessageBus([new M\Middleware\HandleMessageMiddleware($handlers)]);
    $events->addSubscriber(new M\EventListener\StopWorkerOnMessageLimitListener($count));
    $events->addListener(
        M\Event\WorkerMessageFailedEvent::class,
        fn ($event) => fail((string) $event->getThrowable()),
    );
    (new M\Worker(['orders' => $transport], $bus, $events))->run(['sleep' => 10_000]);
}

function consume(string $dsn, int $count): void
{
    $events = new EventDispatcher();
    $events->addListener(M\Event\WorkerMessageHandledEvent::class, function ($event) {
        $envelope = $event->getEnvelope();
        echo json_encode([
            'id' => $envelope->getMessage()->orderId,
            'note' => $envelope->getMessage()->note,
            'bus' => $envelope->last(M\Stamp\BusNameStamp::class)?->getBusName(),
            'at' => microtime(true),
        ], JSON_THROW_ON_ERROR), "\n";
    });
    work(transport($dsn), fn () => null, $count, $events);
}

/** Wall time and CPU time, in seconds. */
function clocks(): array
{
    $used = getrusage();
    $micros = $used['ru_utime.tv_usec'] + $used['ru_stime.tv_usec'];

    return [hrtime(true) / 1e9, $used['ru_utime.tv_sec'] + $used['ru_stime.tv_sec'] + $micros / 1e6];
}

function bench(string $dsn, int $count): void
{
    transport($dsn)->setup(); // once, so that the worker need not check
    [$seen, $first, $last] = [0, null, null];
    $handler = function () use (&$seen, &$first, &$last, $count) {
        $first ??= clocks();
        if (++$seen === $count) {
            $last = clocks();
        }
    };
    work(transport($dsn, options: ['auto_setup' => false]), $handler, $count, new EventDispatcher());

    // getrusage would report the parent's peak, which a child inherits.
    preg_match('/VmHWM:\s*(\d+)/', file_get_contents('/proc/self/status'), $peak);
    file_put_contents(getenv('BENCH_RESULT'), json_encode([
        'rate' => ($count - 1) / ($last[0] - $first[0]),
        'cpu_us' => ($last[1] - $first[1]) / ($count - 1) * 1e6,
        'rss_mib' => $peak[1] / 1024,
    ]));
}

ini_set('display_errors', 'stderr');
load();
$arguments = array_slice($argv, 2);
match ($argv[1] ?? null) {
    'check' => null,
    'produce' => produce(...$arguments),
    'consume' => consume(...$arguments),
    'bench' => bench(...$arguments),
    default => fail('expected check, produce, consume or bench'),
};
